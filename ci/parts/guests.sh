# shellcheck shell=bash
# QEMU, and the guests' kernels and userland.

GUESTS=$PWD/target/vm

# fetch_guest ARCHITECTURE SERIES PACKAGE...: a kernel and a userland, from this machine's sources.
fetch_guest() {
  local architecture=$1 folder=$GUESTS/$1 series=$2 packages image
  local work=$folder/apt kernel=$folder/kernel-$series
  shift 2
  [[ -e $folder/packages && $(<"$folder/packages") == "$*" ]] || rm -rf "$folder/root"
  [[ -d $folder/root && -d $kernel ]] && return
  say "fetching Linux $series for the $architecture guest; under a minute"
  rm -rf "$work"
  foreign_apt "$work" "$architecture"
  if [[ ! -d $kernel ]]; then
    image=$(newest_kernel "$architecture" "$series")
    extract "$work" "$work/kernel" "$image"
    mv "$work/kernel" "$kernel"
  fi
  if [[ ! -d $folder/root ]]; then
    mapfile -t packages < <(closure "$@")
    extract "$work" "$work/root" "$@" "${packages[@]}"
    # An emulated guest would spend many seconds on this whenever a Python function starts.
    if [[ -e $work/root/usr/bin/python3 && -x /usr/bin/python3 ]]; then
      /usr/bin/python3 -m compileall -qq "$work"/root/usr/lib/python3.*
    fi
    echo "$*" >"$folder/packages"
    mv "$work/root" "$folder/root"
  fi
  rm -r "$work"
}

setup_guests() {
  [[ -e /etc/debian_version && $(uname -m) == x86_64 ]] || die "the vm target needs Debian on x86-64"
  mkdir -p "$GUESTS"
  exec 8>"$GUESTS/lock"
  flock 8
  if ! has qemu-system-x86_64 || ! has qemu-system-aarch64; then
    unpack qemu-system-x86 qemu-system-arm qemu-system-common qemu-system-data seabios
    wrap qemu-system-x86_64 qemu-system-aarch64
  fi
  local userland=(busybox-static dash ibverbs-providers ibverbs-utils iproute2 libcap2-bin librdmacm1 nftables)
  local host=("${userland[@]}" python3 runc strace)
  fetch_guest amd64 "${OFFPATH_VM_KERNEL:-6.12}" "${host[@]}"
  # swift/table1 and Swift's tests take a second kernel. Only Debian 12's sources have another.
  if [[ $(</etc/debian_version) == 12.* ]]; then
    fetch_guest amd64 6.1 "${host[@]}"
  fi
  fetch_guest arm64 6.12 "${userland[@]}"
  # Guests cannot write to the checkout, and would compile the function library at every start.
  [[ ! -x /usr/bin/python3 ]] || /usr/bin/python3 -m compileall -qq testbed/offpath
  exec 8>&-
}
