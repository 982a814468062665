# shellcheck shell=bash
# The unmodified programs that run under hetero-socket: Redis, Node.js and curl.

setup_programs() {
  local missing=()
  # Debian's Node.js loads parts of itself from /usr/share, so it cannot be merely unpacked.
  has node || missing+=(nodejs)
  has curl || missing+=(curl)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
  has redis-server && has redis-benchmark && return
  has apt-get || { say "please install Redis"; return; }
  unpack redis-server redis-tools
  wrap redis-server redis-benchmark
}
