# shellcheck shell=bash
# The programs that hetero-netns runs.

setup_netns() {
  has ip || apt_install iproute2
  has nft && return
  unpack nftables
  wrap nft
}
