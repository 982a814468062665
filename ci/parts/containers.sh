# shellcheck shell=bash
# runc, for functions that start in containers.

setup_containers() {
  has runc && return
  has apt-get || { say "please install runc"; return; }
  unpack runc
  ln -sf ../root/usr/sbin/runc "$TOOLS/bin"
  # It needs a wrapper only if this machine lacks one of its libraries.
  runc --version >/dev/null 2>&1 || { rm "$TOOLS/bin/runc" && wrap runc; }
}
