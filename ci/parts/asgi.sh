# shellcheck shell=bash
# Granian and Uvicorn, the peers of Python functions.

make_asgi() {
  .venv/bin/python -m pip install --quiet --constraint ci/constraints.txt --editable '.[asgi]'
}

setup_asgi() {
  setup_python
  once asgi make_asgi .venv/bin/granian pyproject.toml ci/constraints.txt
}
