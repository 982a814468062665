# shellcheck shell=bash
# clang, which compiles lambdas.

setup_clang() {
  has clang || apt_install clang
}
