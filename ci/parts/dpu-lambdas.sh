# shellcheck shell=bash
# The lambda runtime for arm64, and its library for Debian's DPDK.

make_dpu_dpdk() {
  # shellcheck disable=SC2034 # foreign_apt sets `apt`, and closure reads it.
  local folder=$PWD/target/${DPU_TRIPLE:?} apt packages
  local work=$folder/apt root=$folder/dpdk
  need_cross_compiler
  if [[ ! -d $root ]]; then
    foreign_apt "$work" arm64
    mapfile -t packages < <(closure '?name("^librte-(hash|mempool-ring|net-memif)[0-9]+$")' | grep ^librte)
    extract "$work" "$work/root" libbsd-dev "${packages[@]}"
    extract_deb "$(download "$work" libdpdk-dev)" "$work/root" --exclude='*.a'
    mv "$work/root" "$root"
    rm -r "$work"
  fi
  make --silent --always-make -C stack/drivers/dpdk/shim CC=aarch64-linux-gnu-gcc DPDK_ROOT="$root" \
    RPATH=/usr/lib/aarch64-linux-gnu OUT="$folder/lib"
}

setup_dpu-lambdas() {
  compiled dpu-lambdas "target/$DPU_TRIPLE/$PROFILE/offpath-lambda" "cross_build lambdas"
  once dpu-dpdk make_dpu_dpdk "target/$DPU_TRIPLE/lib/liboffpath_dpdk.so" stack/drivers/dpdk/shim
}
