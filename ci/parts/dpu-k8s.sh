# shellcheck shell=bash
# HeteroK8s for arm64.

setup_dpu-k8s() { compiled dpu-k8s "target/$DPU_TRIPLE/$PROFILE/offpath-k8s" "cross_build k8s"; }
