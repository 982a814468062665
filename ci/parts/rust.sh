# shellcheck shell=bash
# Rust and a C compiler.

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

setup_rust() { need_rust; }
