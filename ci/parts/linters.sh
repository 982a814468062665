# shellcheck shell=bash
# All that ci/lint needs: also the linters of C, Nix and the GitHub workflow, and DPDK's headers.

make_nix_format() {
  say "building the Nix formatter"
  need_rust
  cargo build --quiet --locked --manifest-path ci/nix-format/Cargo.toml --target-dir "$TOOLS/nix-format"
  ln -sf ../nix-format/debug/nix-format "$TOOLS/bin"
}

setup_linters() {
  setup_dev
  has clang-tidy || apt_install clang-tidy
  setup_dpdk
  setup_nix
  once nix-format make_nix_format "$TOOLS/bin/nix-format" ci/nix-format
  local missing=() program
  for program in actionlint deadnix statix; do has "$program" || missing+=("$program"); done
  ((${#missing[@]})) || return 0
  has micromamba || die "install ${missing[*]}, or micromamba so that they can be fetched"
  micromamba create --yes --quiet --prefix "$TOOLS/conda" --channel conda-forge actionlint deadnix statix
  ln -sf ../conda/bin/{actionlint,deadnix,statix} "$TOOLS/bin"
}
