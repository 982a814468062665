# shellcheck shell=bash
# The compilers for arm64.

DPU_TRIPLE=aarch64-unknown-linux-gnu

need_cross_compiler() {
  need_rust
  if ! has aarch64-linux-gnu-gcc || [[ ! -e /usr/aarch64-linux-gnu/lib/libc.so ]]; then
    apt_install gcc-aarch64-linux-gnu libc6-dev-arm64-cross
  fi
  [[ -d $(rustc --print target-libdir --target $DPU_TRIPLE) ]] || rustup target add $DPU_TRIPLE ||
    die "install Rust's standard library for $DPU_TRIPLE"
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
}

# cross_build PART: `build`, for arm64.
cross_build() {
  need_cross_compiler
  CARGO_BUILD_TARGET=$DPU_TRIPLE build "$1"
}

setup_cross() { need_cross_compiler; }
