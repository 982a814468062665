# shellcheck shell=bash
# All that the vm target needs.

setup_vm() {
  setup_guests
  setup_dpu
}
