# shellcheck shell=bash
# DPDK with testpmd, and the library through which the lambda runtime uses it.

dpdk_depends() { apt-cache "${apt[@]}" depends --important "$1" | awk '/Depends: lib/ { print $2 }'; }

# The two -dev packages depend on every driver there is, so only their own files are taken.
fetch_dpdk() {
  say "fetching DPDK"
  local work apt wanted packages
  mkdir -p "$TOOLS/bin"
  work=$(mktemp -d "$TOOLS/apt.XXXXXX")
  private_apt "$work"
  mapfile -t wanted < <(
    dpdk_depends dpdk-dev | grep -v '^libdpdk-dev$'
    dpdk_depends libdpdk-dev | grep -E '^librte-net-(memif|af-packet)'
  )
  mapfile -t packages < <({ printf '%s\n' "${wanted[@]}" | grep ^librte; closure "${wanted[@]}"; } | sort -u)
  extract "$work" "$TOOLS/root" libbsd-dev "${packages[@]}"
  extract_deb "$(download "$work" libdpdk-dev)" "$TOOLS/root" --exclude='*.a'
  extract_deb "$(download "$work" dpdk-dev)" "$TOOLS/root" ./usr/bin/dpdk-testpmd
  rm -r "$work"
  wrap dpdk-testpmd
}

make_dpdk() {
  local root=
  pkg-config --exists libdpdk || root=$TOOLS/root
  make --silent --always-make -C "${sources:?}/stack/drivers/dpdk/shim" DPDK_ROOT="$root" OUT="$PWD/target/lib"
}

setup_dpdk() {
  has pkg-config || apt_install pkg-config
  if ! pkg-config --exists libdpdk || ! has dpdk-testpmd; then
    has apt-get || { say "please install DPDK with its headers and testpmd"; return; }
    [[ -e $TOOLS/bin/dpdk-testpmd ]] || fetch_dpdk
  fi
  once dpdk make_dpdk target/lib/liboffpath_dpdk.so "$sources/stack/drivers/dpdk/shim"
}
