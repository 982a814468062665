# shellcheck shell=bash
# The daemons, the function libraries and the examples, with the Python environment that runs them.

make_core() {
  build core --features "${OFFPATH_FEATURES:-}"
  # Whichever library it is linked with, it looks for that of target/release. Tests give it theirs.
  make --silent --always-make -C examples/c CC="${CC:-cc} -L../../target/$PROFILE"
}

setup_core() {
  setup_python
  compiled core "target/$PROFILE/offpathd" make_core examples
}
