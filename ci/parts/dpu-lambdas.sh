# shellcheck shell=bash
# The lambda runtime for arm64.

make_dpu_lambdas() {
  say "building the lambda runtime for the DPU"
  need_cross_compiler
  build_lambdas "target/$DPU_TRIPLE" --target "$DPU_TRIPLE"
}

setup_dpu-lambdas() {
  compiled dpu-lambdas make_dpu_lambdas "target/$DPU_TRIPLE/$PROFILE/offpath-lambda"
}
