# shellcheck shell=bash
# The round trip on iceoryx2.

setup_bench() { compiled bench "target/$PROFILE/offpath-bench-iceoryx2"; }
