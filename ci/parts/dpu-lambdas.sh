# shellcheck shell=bash
# The lambda runtime for arm64.

setup_dpu-lambdas() { compiled dpu-lambdas "target/$DPU_TRIPLE/$PROFILE/offpath-lambda" "cross_build lambdas"; }
