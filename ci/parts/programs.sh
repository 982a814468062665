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
  # Debian's Node.js loads parts of itself from /usr/share, so it cannot be merely unpacked.
  has node || missing+=(nodejs)
  has curl || missing+=(curl)
  has ip || missing+=(iproute2)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
  missing=()
  for program in redis-server memcached; do has "$program" || missing+=("$program"); done
  ((${#missing[@]})) || return 0
  has apt-get || { say "please install ${missing[*]}"; return; }
  unpack "${missing[@]}"
  wrap "${missing[@]}"
}
