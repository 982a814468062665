# shellcheck shell=bash
# HeteroK8s.

setup_k8s() { compiled k8s "target/$PROFILE/offpath-k8s"; }
