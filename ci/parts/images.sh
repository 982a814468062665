# shellcheck shell=bash
# The tools of `offpath image build`, which fetches the images' own packages when it runs.

setup_images() {
  [[ -e /etc/debian_version && $(uname -m) == x86_64 ]] || die "building an image needs Debian on x86-64"
  # With k3s, an image holds HeteroPod's container, which has this machine's ip, nft and BusyBox.
  setup_network
  local -A package_of=([debugfs]=e2fsprogs [depmod]=kmod [mcopy]=mtools [mformat]=mtools
    [busybox]=busybox-static [mke2fs]=e2fsprogs [mksquashfs]=squashfs-tools [sfdisk]=fdisk)
  local programs=() packages=() program
  for program in "${!package_of[@]}"; do
    has "$program" || { programs+=("$program") && packages+=("${package_of[$program]}"); }
  done
  if ((${#programs[@]})); then
    unpack "${packages[@]}"
    # The package's own link is absolute.
    ln -sfn ../bin/kmod "$TOOLS/root/usr/sbin/depmod"
    wrap "${programs[@]}"
  fi
}
