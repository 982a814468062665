# shellcheck shell=bash
# A throwaway cluster, and all that the image with every daemon holds.

setup_kubernetes() {
  setup_stack
  setup_netns
  setup_k8s
  setup_tools
  setup_cluster
}
