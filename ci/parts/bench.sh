# shellcheck shell=bash
# The binaries that only `offpath bench` needs.

make_bench() {
  say "building the benchmarks"
  need_rust
  cargo build --release --locked --package offpath-bench --package offpath-bench-iceoryx2
}

setup_bench() {
  once bench make_bench target/release/offpath-bench-iceoryx2 Cargo.toml Cargo.lock stack
}
