# shellcheck shell=bash
# clang and wasm-ld, which compile lambdas.

setup_clang() {
  { has clang && has wasm-ld; } || apt_install clang lld
}
