# shellcheck shell=bash
# The lambda compiler and runtime. Apps without lambdas are spared the minutes that wasmtime takes.

# build_lambdas FOLDER OPTION...: builds with their own profile, and puts them with the other binaries.
build_lambdas() {
  local folder=$1
  shift
  cargo build --profile lambda --locked --package offpath-lambda --package offpath-lambda-compiler "$@"
  mkdir -p "$folder/release"
  install "$folder"/lambda/offpath-lambda{,-build} "$folder/release"
}

make_lambdas() {
  say "building the lambda runtime"
  need_rust
  build_lambdas target
}

setup_lambdas() {
  setup_clang
  once lambdas make_lambdas target/release/offpath-lambda Cargo.toml Cargo.lock stack
}
