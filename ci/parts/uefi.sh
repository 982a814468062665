# shellcheck shell=bash
# The firmware with which the tests boot a disk image.

setup_uefi() {
  [[ -e $TOOLS/root/usr/share/OVMF/OVMF_CODE_4M.fd ]] || unpack ovmf
}
