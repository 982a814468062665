# shellcheck shell=bash
# The lambda compiler and runtime. Apps without lambdas are spared the minutes that wasmtime takes.

# build_lambdas FOLDER OPTION...: builds with their own profile, and puts them with the other binaries.
build_lambdas() {
  local folder=$1 own=lambda
  shift
  [[ $PROFILE == release ]] || own=$PROFILE-lambda
  cargo build --profile "$own" --locked --package offpath-lambda --package offpath-lambda-compiler "$@"
  mkdir -p "$folder/$PROFILE"
  install "$folder/$own"/offpath-lambda{,-build} "$folder/$PROFILE"
}

make_lambdas() {
  say "building the lambda runtime"
  need_rust
  build_lambdas target
}

setup_lambdas() {
  setup_clang
  compiled lambdas make_lambdas "target/$PROFILE/offpath-lambda"
}
