# shellcheck shell=bash
# The lambda compiler and runtime. Apps without lambdas are spared the minutes that wasmtime takes.

setup_lambdas() {
  setup_clang
  compiled lambdas "target/$PROFILE/offpath-lambda"
}
