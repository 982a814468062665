//! With the `sdk` feature, generates bindings from the user's SDK, for src/sys.rs to compare with.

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

    const HEADERS: &str = "buf buf_inventory comch comch_consumer comch_producer ctx dev dma \
                           error log mmap pe rdma_bridge version";

    fn variable(name: &str) -> Option<PathBuf> {
        println!("cargo::rerun-if-env-changed={name}");
        env::var_os(name).map(PathBuf::from)
    }

    fn include_folders() -> Result<Vec<PathBuf>, String> {
        let named =
            variable("DOCA_INCLUDE_DIR").or(variable("DOCA_DIR").map(|it| it.join("include")));
        let known = || pkg_config::Config::new().cargo_metadata(false).probe("doca-common").ok();
        let folders = named.map(|it| vec![it]).or_else(|| Some(known()?.include_paths));
        let folders = folders.unwrap_or_else(|| vec!["/opt/mellanox/doca/include".into()]);
        if !folders.iter().any(|it| it.join("doca_version.h").exists()) {
            return Err(format!(
                "the `doca` feature needs the DOCA SDK, and doca_version.h is not in {folders:?}; \
                 set DOCA_DIR to where it is, or leave the feature out, as DOCA works without it"
            ));
        }
        Ok(folders)
    }

    pub fn bind() -> Result<(), String> {
        let include = |name| format!("#include <doca_{name}.h>\n");
        let bindings = bindgen::builder()
            .header_contents("sdk.h", &HEADERS.split(' ').map(include).collect::<String>())
            .clang_args(include_folders()?.iter().map(|folder| format!("-I{}", folder.display())))
            .clang_arg("-DDOCA_ALLOW_EXPERIMENTAL_API")
            .allowlist_item("(doca|DOCA)_.*")
            .opaque_type("ibv_.*")
            .prepend_enum_name(false)
            .generate_comments(false)
            .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
            .generate()
            .map_err(|error| {
                format!(
                    "{error}\nDOCA's headers need libibverbs-dev, and reading them libclang-dev"
                )
            })?;
        let file = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("sdk.rs");
        bindings.write_to_file(file).map_err(|error| error.to_string())
    }
}
