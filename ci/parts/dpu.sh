# shellcheck shell=bash
# The binaries for arm64.

make_dpu() {
  say "building for the DPU"
  need_cross_compiler
  cargo build --profile "$PROFILE" --locked --target "$DPU_TRIPLE" --package offpathd --package offpath-k8s \
    --package offpath-load --package offpath-netns --package offpath-socket --package offpath-socket-preload
}

setup_dpu() {
  compiled dpu make_dpu "target/$DPU_TRIPLE/$PROFILE/offpathd"
}
