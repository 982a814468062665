# shellcheck shell=bash
# The parts of a throwaway Kubernetes cluster, and a registry.

KUBERNETES=$TOOLS/kubernetes

fetch_kubernetes() {
  say "fetching Kubernetes"
  has micromamba || die "install micromamba, so that Kubernetes can be fetched from conda-forge"
  micromamba create --yes --quiet --prefix "$KUBERNETES" --channel conda-forge \
    kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34
  local program
  for program in kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl; do
    ln -sf "../kubernetes/bin/$program" "$TOOLS/bin"
  done
}

setup_kubernetes() {
  mkdir -p "$TOOLS/bin"
  has openssl || apt_install openssl
  has ip || apt_install iproute2
  [[ -e $TOOLS/bin/kubectl ]] || fetch_kubernetes
  [[ -e $TOOLS/bin/docker-registry ]] && return
  unpack busybox-static containerd containernetworking-plugins etcd-server runc docker-registry
  wrap busybox containerd containerd-shim-runc-v2 ctr etcd runc docker-registry
}
