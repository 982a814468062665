# shellcheck shell=bash
# The binaries that only `offpath bench` needs.

make_bench() {
  say "building the benchmarks"
  need_rust
  cargo build --profile "$PROFILE" --locked --package offpath-bench --package offpath-bench-iceoryx2
}

setup_bench() {
  compiled bench make_bench "target/$PROFILE/offpath-bench-iceoryx2"
}
