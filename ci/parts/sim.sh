# shellcheck shell=bash
# The NIC model, with clang and lld for its kernels.

make_sim() {
  say "building the NIC model"
  need_rust
  cargo build --release --locked --package offpath-sim
}

setup_sim() {
  { has clang && has ld.lld; } || apt_install clang lld
  once sim make_sim target/release/offpath-sim Cargo.toml Cargo.lock stack
}
