//! Finds the F-Stack that the user installed, and the libraries that it needs.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "link")]
    if let Err(error) = link() {
        println!("cargo::error={error}");
    }
}

#[cfg(feature = "link")]
fn link() -> Result<(), String> {
    use std::path::PathBuf;

    println!("cargo::rerun-if-env-changed=FSTACK_DIR");
    let root = std::env::var_os("FSTACK_DIR").map_or("/usr/local".into(), PathBuf::from);
    let library = root.join("lib/libfstack.a");
    if !library.exists() {
        return Err(format!(
            "the `fstack` feature needs F-Stack, and there is no {}; install F-Stack 1.24, or \
             set FSTACK_DIR to where it is (docs/ingress.md)",
            library.display()
        ));
    }
    println!("cargo::rerun-if-changed={}", library.display());
    println!("cargo::rustc-link-search=native={}", root.join("lib").display());
    // FreeBSD's subsystems register themselves; nothing refers to them.
    println!("cargo::rustc-link-lib=static:+whole-archive,-bundle=fstack");
    for package in ["libdpdk", "libcrypto"] {
        pkg_config::probe_library(package).map_err(|_| {
            format!(
                "F-Stack needs {package}, which pkg-config cannot find; install the one that \
                 F-Stack was built with, or add its folder to PKG_CONFIG_PATH"
            )
        })?;
    }
    // F-Stack calls this driver by name, and pkg-config lists drivers only for static linking.
    println!("cargo::rustc-link-lib=rte_net_bond");
    Ok(())
}
