# shellcheck shell=bash
# What `offpath deploy --workloads` installs, in the mirror of the tests' own machines.

make_hosts_workloads() {
  say "fetching the test hosts' workloads"
  local names
  read -ra names < <(.venv/bin/python -c 'from offpath.provision.workloads import *; print(*ON_A_HOST, *COMPILERS, *DPDK)')
  mirror_for_hosts "${names[@]}"
  touch target/hosts/has-workloads
}

setup_hosts-workloads() {
  setup_python
  setup_hosts
  once hosts-workloads make_hosts_workloads target/hosts/has-workloads testbed/offpath/provision/workloads.py
}
