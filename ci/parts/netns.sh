# shellcheck shell=bash
# hetero-netns. clang compiles its eBPF.

setup_netns() {
  setup_network
  setup_clang
  compiled netns "target/$PROFILE/offpath-netns"
}
