# shellcheck shell=bash
# What the tests of `offpath bfb` need: FUSE for the mock rshim, the installer's tools, and sshd.

setup_bfb() {
  local missing=()
  [[ $(ldconfig -p) == *libfuse.so.2* ]] || missing+=(libfuse2)
  has mcopy || missing+=(mtools)
  has sfdisk || missing+=(fdisk)
  has cpio || missing+=(cpio)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
  has ssh || apt_install openssh-client
  # Installing it would open this machine's port 22.
  has sshd || { unpack openssh-server && wrap sshd; }
}
