# shellcheck shell=bash
# What the tests of `offpath bfb` need: FUSE for the mock rshim, and the installer's disk tools.

setup_bfb() {
  local missing=()
  [[ $(ldconfig -p) == *libfuse.so.2* ]] || missing+=(libfuse2)
  has mcopy || missing+=(mtools)
  has sfdisk || missing+=(fdisk)
  has cpio || missing+=(cpio)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}
