# shellcheck shell=bash
# Yosys.

setup_synthesis() {
  has yosys || apt_install yosys
}
