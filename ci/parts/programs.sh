# shellcheck shell=bash
# The unmodified programs that run under hetero-socket: sockperf, Redis, memcached and Node.js.

setup_sockperf() {
  has sockperf && return
  has apt-get || { say "please install sockperf"; return; }
  unpack sockperf
  wrap sockperf
}

setup_programs() {
  setup_tools
  setup_sockperf
  local missing=()
  # Debian's Node.js loads parts of itself from /usr/share, so it cannot be merely unpacked.
  has node || missing+=(nodejs)
  has curl || missing+=(curl)
  has ip || missing+=(iproute2)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
  setup_memcached
  has redis-server && has redis-benchmark && return
  has apt-get || { say "please install Redis"; return; }
  unpack redis-server redis-tools
  wrap redis-server redis-benchmark
}
