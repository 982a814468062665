# shellcheck shell=bash
# The programs that set up network namespaces.

setup_network() {
  has ip || apt_install iproute2
  has nft && return
  unpack nftables
  wrap nft
}
