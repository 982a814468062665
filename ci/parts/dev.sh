# shellcheck shell=bash
# Test runners, linters and rdma-core's headers.

make_dev() {
  .venv/bin/python -m pip install --quiet --constraint ci/constraints.txt --editable '.[dev]'
}

setup_dev() {
  setup_stack
  once dev make_dev .venv/bin/pytest pyproject.toml ci/constraints.txt
  local missing=() program
  for program in clang-tidy curl git openssl shellcheck verilator; do has "$program" || missing+=("$program"); done
  [[ -e /usr/include/infiniband/verbs.h ]] || missing+=(libibverbs-dev)
  [[ -e /usr/include/rdma/rdma_cma.h ]] || missing+=(librdmacm-dev)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
  { cargo clippy --version && cargo fmt --version; } &>/dev/null || rustup component add clippy rustfmt
  has statix && has deadnix && return
  has micromamba || die "install statix and deadnix, or micromamba so that they can be fetched"
  micromamba create --yes --quiet --prefix "$TOOLS/conda" --channel conda-forge statix deadnix
  mkdir -p "$TOOLS/bin"
  ln -sf ../conda/bin/statix ../conda/bin/deadnix "$TOOLS/bin"
}
