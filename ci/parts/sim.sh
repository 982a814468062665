# shellcheck shell=bash
# The NIC model, with clang and lld for its kernels.

make_sim() {
  say "building the NIC model"
  need_rust
  cargo build --profile "$PROFILE" --locked --package offpath-sim
}

setup_sim() {
  { has clang && has ld.lld; } || apt_install clang lld
  compiled sim make_sim "target/$PROFILE/offpath-sim"
}
