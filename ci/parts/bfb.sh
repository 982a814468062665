# shellcheck shell=bash
# What the tests of `offpath bfb` need: FUSE, the installer's tools, sshd and UEFI for arm64.

setup_bfb() {
  local missing=()
  [[ $(ldconfig -p) == *libfuse.so.2* ]] || missing+=(libfuse2)
  has mcopy || missing+=(mtools)
  has sfdisk || missing+=(fdisk)
  has cpio || missing+=(cpio)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
  has ssh || apt_install openssh-client
  # Installing the server would open this machine's port 22.
  if [[ ! -x $TOOLS/bin/sshd || ! -d $TOOLS/root/usr/share/AAVMF ]]; then
    unpack openssh-server qemu-efi-aarch64
    wrap sshd
  fi
}
