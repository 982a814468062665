//! What a dependency cannot ask of the linker for itself.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // F-Stack finds its subsystems by the bounds of their sections, which lld would discard.
    #[cfg(feature = "fstack")]
    println!("cargo::rustc-link-arg=-Wl,-z,nostart-stop-gc");
}
