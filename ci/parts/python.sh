# shellcheck shell=bash
# The Python environment.

make_python() {
  say "setting up the Python environment"
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    die "Python 3.11 or later is needed as python3, and this is $(python3 --version)"
  python3 -m venv .venv
  .venv/bin/python -m pip install --quiet --constraint ci/constraints.txt --editable .
}

setup_python() {
  once python make_python .venv/bin/python pyproject.toml ci/constraints.txt
}
