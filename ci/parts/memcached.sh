# shellcheck shell=bash
# memcached, which the key-value lambdas ask.

setup_memcached() {
  has memcached && return
  has apt-get || { say "please install memcached"; return; }
  unpack memcached
  wrap memcached
}
