//! Finds the SDK that the user installed, and generates bindings from its headers.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "sdk")]
    if let Err(error) = sdk::bind() {
        error.lines().for_each(|line| println!("cargo::error={line}"));
    }
}

#[cfg(feature = "sdk")]
mod sdk {
    use std::env;
    use std::path::{Path, PathBuf};

    const DEFAULT_ROOT: &str = "/opt/mellanox/doca";
    const LIBRARIES: [&str; 4] = ["comch", "dma", "rdma", "common"];
    const HEADERS: &str = "buf buf_inventory comch comch_consumer comch_producer ctx dev dma \
                           error mmap pe rdma version";

    fn variable(name: &str) -> Option<PathBuf> {
        println!("cargo::rerun-if-env-changed={name}");
        env::var_os(name).map(PathBuf::from)
    }

    fn ask_pkg_config() -> Option<Vec<PathBuf>> {
        let probe = |name| pkg_config::probe_library(&format!("doca-{name}")).ok();
        let libraries: Option<Vec<_>> = LIBRARIES.into_iter().map(probe).collect();
        Some(libraries?.into_iter().flat_map(|library| library.include_paths).collect())
    }

    /// Tells cargo what to link, and returns the folders of the headers.
    fn find() -> Result<Vec<PathBuf>, String> {
        let (root, include) = (variable("DOCA_DIR"), variable("DOCA_INCLUDE_DIR"));
        if root.is_none()
            && include.is_none()
            && let Some(folders) = ask_pkg_config()
        {
            return Ok(folders);
        }
        let root = root.unwrap_or_else(|| DEFAULT_ROOT.into());
        let include = include.unwrap_or_else(|| root.join("include"));
        if !include.join("doca_version.h").exists() {
            return Err(format!(
                "the `doca` feature needs the DOCA SDK, and {} has no doca_version.h; install \
                 DOCA 3.0 with its development packages, or set DOCA_DIR to where it is",
                include.display()
            ));
        }
        let arch = env::var("CARGO_CFG_TARGET_ARCH").expect("cargo sets it");
        for folder in [&format!("lib/{arch}-linux-gnu"), "lib64", "lib"] {
            println!("cargo::rustc-link-search=native={}", root.join(folder).display());
        }
        LIBRARIES.iter().for_each(|name| println!("cargo::rustc-link-lib=doca_{name}"));
        Ok(vec![include])
    }

    pub fn bind() -> Result<(), String> {
        println!("cargo::rustc-link-lib=rdmacm");
        let include = |name| format!("#include <doca_{name}.h>\n");
        let bindings = bindgen::builder()
            .header_contents("sdk.h", &HEADERS.split(' ').map(include).collect::<String>())
            .clang_args(find()?.iter().map(|folder| format!("-I{}", folder.display())))
            .clang_arg("-DDOCA_ALLOW_EXPERIMENTAL_API")
            .allowlist_item("(doca|DOCA)_.*")
            .allowlist_function("rdma_.*")
            .opaque_type("ibv_(context|cq|pd|qp|srq|comp_channel)")
            .default_enum_style(bindgen::EnumVariation::NewType {
                is_bitfield: false,
                is_global: true,
            })
            .prepend_enum_name(false)
            .generate_comments(false)
            .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
            .generate()
            .map_err(|error| {
                format!("{error}\nDOCA's headers need librdmacm-dev, and reading them libclang-dev")
            })?;
        let file = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("sdk.rs");
        bindings.write_to_file(file).map_err(|error| error.to_string())
    }
}
