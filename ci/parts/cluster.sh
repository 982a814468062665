# shellcheck shell=bash
# Kubernetes itself, a container runtime and a registry.

fetch_kubernetes() {
  begin kubernetes
  micromamba create --yes --quiet --prefix "$TOOLS/kubernetes" --channel conda-forge \
    kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34
  local program
  for program in kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl; do
    ln -sf "../kubernetes/bin/$program" "$TOOLS/bin"
  done
}

fetch_runtime() {
  unpack busybox-static containerd containernetworking-plugins docker-registry etcd-server runc
  # These two get their libraries from containerd's wrapper.
  ln -sf ../root/usr/sbin/runc ../root/usr/bin/containerd-shim-runc-v2 "$TOOLS/bin"
  wrap busybox containerd ctr etcd docker-registry
}

setup_cluster() {
  if ! has micromamba || ! has apt-get; then
    say "a throwaway cluster needs apt, and micromamba to fetch Kubernetes; going on without one"
    return
  fi
  setup_network
  mkdir -p "$TOOLS/bin"
  has openssl || apt_install openssl
  [[ -e /etc/ssl/certs/ca-certificates.crt ]] || apt_install ca-certificates
  [[ -e $TOOLS/bin/kubectl ]] || fetch_kubernetes
  [[ -e $TOOLS/bin/docker-registry ]] || fetch_runtime
}
