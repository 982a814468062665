# shellcheck shell=bash
# The binaries, and the Python environment that runs them.

make_stack() {
  say "building the stack"
  need_rust
  cargo build --profile "$PROFILE" --locked --features "${OFFPATH_FEATURES:-}"
  # Whichever library it is linked with, it looks for that of target/release. Tests give it theirs.
  make --silent --always-make -C examples/c CC="${CC:-cc} -L../../target/$PROFILE"
}

setup_stack() {
  setup_python
  compiled stack make_stack "target/$PROFILE/offpathd" examples
}
