# shellcheck shell=bash
# A small stock Debian for the tests' own machines, which they boot in namespaces. It needs root.

# They have no way out, so what `offpath deploy` installs comes from a mirror on their own disk.
mirror_for_hosts() {
  local folder=$PWD/target/hosts apt packages
  local root=$folder/root mirror=$folder/root/srv/mirror
  echo 'deb http://deb.debian.org/debian bookworm main' >"$folder/sources.list"
  private_apt "$folder/apt" -o "Dir::Etc::SourceList=$folder/sources.list" \
    -o Dir::Etc::SourceParts=/dev/null -o "Dir::State::status=$root/var/lib/dpkg/status"
  mapfile -t packages < <(closure "$@")
  mkdir -p "$mirror"
  (cd "$mirror" && apt-get -qq "${apt[@]}" download "${packages[@]}" && dpkg-scanpackages . >Packages 2>/dev/null)
  rm -r "$folder/apt"
}

make_hosts() {
  say "fetching the test hosts' system"
  local folder=$PWD/target/hosts
  local root=$folder/root
  has mmdebstrap || apt_install mmdebstrap
  rm -rf "$folder"
  mkdir -p "$folder"
  mmdebstrap --quiet --variant=apt --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --include=dbus,ibverbs-providers,iproute2,librdmacm1,netplan.io,openssh-server,python3-apt,sudo,systemd \
    bookworm "$root" 'deb http://deb.debian.org/debian bookworm main'
  mirror_for_hosts nginx runc wrk
  echo 'deb [trusted=yes] file:/srv/mirror ./' >"$root/etc/apt/sources.list"
  # That of Ubuntu 22.04, which one of them takes for its own.
  micromamba create --yes --quiet --prefix "$root/opt/python3.10" --channel conda-forge python=3.10
  echo /usr/lib/python3/dist-packages >"$root/opt/python3.10/lib/python3.10/site-packages/debian.pth"
  rm "$root"/etc/ssh/ssh_host_*
  : >"$root/etc/machine-id"
  touch "$folder/complete"
}

setup_hosts() {
  has ip || apt_install iproute2
  once hosts make_hosts target/hosts/complete ci/parts/hosts.sh
}
