# shellcheck shell=bash
# sockperf.

setup_sockperf() {
  has sockperf && return
  has apt-get || { say "please install sockperf"; return; }
  unpack sockperf
  wrap sockperf
}
