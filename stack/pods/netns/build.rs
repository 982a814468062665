//! Compiles the eBPF programs.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bpf/binds.c");
    let object = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("binds.o");
    let mut clang = Command::new("clang");
    // The verifier takes a loop's callback only with its type, which -g gives.
    clang
        .args([
            "--target=bpfel",
            "-g",
            "-fdebug-compilation-dir=.",
            "-O2",
            "-Wall",
            "-c",
            "bpf/binds.c",
            "-o",
        ])
        .arg(object);
    let status = clang.status().expect("hetero-netns needs clang, which `ci/setup clang` installs");
    assert!(status.success(), "clang cannot compile bpf/binds.c");
}
