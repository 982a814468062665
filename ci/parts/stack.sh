# shellcheck shell=bash
# The Python environment and the binaries.

need_rust() {
  if ! has cc || ! has make; then apt_install build-essential; fi
  local wanted have
  wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  have=$(rustc --version 2>/dev/null | cut -d' ' -f2) || true
  [[ -n $have ]] && printf '%s\n' "$wanted" "$have" | sort -CV && return
  if ! has rustup; then
    apt-cache show rustup &>/dev/null ||
      die "Rust $wanted or later is needed; install it with rustup (https://rustup.rs)"
    apt_install rustup
  fi
  rustup toolchain install "$wanted" --profile minimal --component clippy,rustfmt --no-self-update
  rustup override set "$wanted"
}

make_python() {
  say "setting up the Python environment"
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    die "Python 3.11 or later is needed as python3, and this is $(python3 --version)"
  python3 -m venv .venv
  .venv/bin/python -m pip install --quiet --constraint ci/constraints.txt --editable .
}

make_stack() {
  say "building the stack"
  need_rust
  cargo build --release --locked --features "${OFFPATH_FEATURES:-}"
  make --silent --always-make -C examples/c
}

setup_stack() {
  once python make_python .venv/bin/python pyproject.toml ci/constraints.txt
  once stack make_stack target/release/offpathd Cargo.toml Cargo.lock stack examples
}
