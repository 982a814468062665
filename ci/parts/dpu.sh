# shellcheck shell=bash
# The binaries for arm64.

make_dpu() {
  say "building for the DPU"
  need_rust
  local triple=aarch64-unknown-linux-gnu
  if ! has aarch64-linux-gnu-gcc || [[ ! -e /usr/aarch64-linux-gnu/lib/libc.so ]]; then
    apt_install gcc-aarch64-linux-gnu libc6-dev-arm64-cross
  fi
  [[ -d $(rustc --print target-libdir --target $triple) ]] || rustup target add $triple ||
    die "install Rust's standard library for $triple"
  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    cargo build --release --locked --target $triple --package offpathd --package offpath-k8s --package offpath-load --package offpath-netns \
    --package offpath-socket --package offpath-socket-preload
}

setup_dpu() {
  once dpu make_dpu target/aarch64-unknown-linux-gnu/release/offpathd Cargo.toml Cargo.lock stack
}
