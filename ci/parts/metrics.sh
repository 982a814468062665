# shellcheck shell=bash
# Prometheus.

setup_metrics() {
  has prometheus && has promtool && return
  has apt-get || { say "please install prometheus"; return; }
  # Its web pages link to jQuery within the unpacked tree, even if this machine has it.
  unpack prometheus libjs-jquery
  wrap prometheus promtool
}
