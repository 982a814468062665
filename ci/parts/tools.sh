# shellcheck shell=bash
# wrk, nginx and HAProxy.

setup_tools() {
  local missing=() program
  for program in wrk nginx haproxy; do has "$program" || missing+=("$program"); done
  ((${#missing[@]})) || return 0
  has apt-get || { say "please install ${missing[*]}"; return; }
  unpack "${missing[@]}"
  wrap "${missing[@]}"
}
