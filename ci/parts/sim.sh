# shellcheck shell=bash
# The NIC model, with clang and lld for its kernels.

setup_sim() {
  { has clang && has ld.lld; } || apt_install clang lld
  compiled sim "target/$PROFILE/offpath-sim"
}
