# shellcheck shell=bash
# Ansible and an SSH client, for `offpath deploy`.

make_deploy() {
  say "installing Ansible"
  .venv/bin/python -m pip install --quiet --constraint ci/constraints.txt --editable '.[deploy]'
}

setup_deploy() {
  setup_python
  has ssh || apt_install openssh-client
  once deploy make_deploy .venv/bin/ansible-playbook pyproject.toml ci/constraints.txt
}
