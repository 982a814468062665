# shellcheck shell=bash
# All that `cargo build` makes.

make_stack() { build stack --features "${OFFPATH_FEATURES:-}"; }

setup_stack() {
  setup_core
  compiled stack "target/$PROFILE/offpath-load" make_stack examples
}
