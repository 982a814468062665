# shellcheck shell=bash
# The daemons for arm64.

make_dpu() {
  cross_build netns
  cargo build --profile "$PROFILE" --locked --target "$DPU_TRIPLE" --package offpathd \
    --package offpath-boutique --package offpath-load --package offpath-socket --package offpath-socket-preload
}

setup_dpu() {
  setup_clang
  compiled dpu "target/$DPU_TRIPLE/$PROFILE/offpathd" make_dpu
}
