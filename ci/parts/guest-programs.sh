# shellcheck shell=bash
# What HeteroPod's and λ-NIC's experiments run in the guests, beside what every guest has.

# add_to_guest ARCHITECTURE PACKAGE...
add_to_guest() {
  local folder=${GUESTS:?}/$1 packages
  local work=$folder/apt root=$folder/root
  [[ -e $root/added && $(<"$root/added") == "$*" ]] && return
  say "fetching programs for the $1 guest; about a minute"
  rm -rf "$work"
  foreign_apt "$work" "$1"
  mapfile -t packages < <(closure "${@:2}")
  extract "$work" "$root" "${packages[@]}"
  # Installing would have made these links.
  find "$root"/usr/lib/*/{blas,lapack} -name '*.so.3' -exec ln -sfrt "$(echo "$root"/usr/lib/*-linux-gnu)" {} + 2>/dev/null || true
  /usr/bin/python3 -m compileall -qq "$root"/usr/lib/python3* || true
  echo "$*" >"$root/added"
  rm -r "$work"
}

setup_guest-programs() {
  setup_guests
  local both=(curl haproxy nginx nodejs python3 util-linux)
  exec 8>"$GUESTS/lock"
  flock 8
  add_to_guest amd64 "${both[@]}" memcached python3-numpy
  add_to_guest arm64 "${both[@]}" '?name("^librte-(hash|mempool-ring|net-(af-packet|memif))[0-9]+$")'
  exec 8>&-
}
