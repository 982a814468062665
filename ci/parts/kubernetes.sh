# shellcheck shell=bash
# A throwaway cluster, and all that the image with every daemon holds.

setup_kubernetes() {
  setup_stack
  setup_netns
  setup_k8s
  setup_tools
  setup_cluster
  [[ -e $TOOLS/root/etc/libibverbs.d/rxe.driver || -e /etc/libibverbs.d/rxe.driver ]] || apt_install ibverbs-providers
  [[ -n $(find "$TOOLS/root/usr/lib" /usr/lib -maxdepth 2 -name librdmacm.so.1) ]] || apt_install librdmacm1
}
