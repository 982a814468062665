# shellcheck shell=bash
# pytest, the linters of Rust, Python and shell, and what the Rust tests need.

make_dev() {
  .venv/bin/python -m pip install --quiet --constraint ci/constraints.txt --editable '.[dev]'
}

setup_dev() {
  setup_python
  once dev make_dev .venv/bin/pytest pyproject.toml ci/constraints.txt
  need_rust
  local missing=() program
  for program in curl git openssl shellcheck verilator; do has "$program" || missing+=("$program"); done
  [[ -e /usr/include/infiniband/verbs.h ]] || missing+=(libibverbs-dev)
  [[ -e /usr/include/rdma/rdma_cma.h ]] || missing+=(librdmacm-dev)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
  { cargo clippy --version && cargo fmt --version; } &>/dev/null || rustup component add clippy rustfmt
}
