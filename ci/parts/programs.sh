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
  local missing=() program
  for program in redis-server memcached; do has "$program" || missing+=("$program"); done
  has apt-get || { has node && ((${#missing[@]} == 0)) || say "please install Node.js, Redis and memcached"; return; }
  # Debian's Node.js loads parts of itself from /usr/share, so it cannot be merely unpacked.
  has node || apt_install nodejs
  ((${#missing[@]})) || return 0
  unpack "${missing[@]}"
  wrap "${missing[@]}"
}
