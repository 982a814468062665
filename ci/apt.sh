# shellcheck shell=bash
# Debian's packages: installed as root, or unpacked into a folder without it.

apt_install() {
  has apt-get || die "install $*; it is done automatically only on Debian and Ubuntu"
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  say "installing $*"
  if ! "${as_root[@]}" apt-get update -qq ||
    ! "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"; then
    die "as root, run: apt-get install $*"
  fi
}

# private_apt WORK [OPTION...]: sets `apt` to options that keep apt's state in WORK, and fills it.
private_apt() {
  mkdir -p "$1/lists/partial" "$1/debs"
  apt=(-o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1" -o Debug::NoLocking=1
    -o "APT::Sandbox::User=$(id -un)" "${@:2}")
  apt-get -qq "${apt[@]}" update
}

# The packages that installing these would bring.
closure() {
  apt-get -qq "${apt[@]}" install --simulate --no-install-recommends "$@" | awk '/^Inst/ { print $2 }'
}

# extract WORK ROOT PACKAGE...: unpacks instead of installing, which takes no root and starts no
# service. As on an installed system, /bin, /lib and /sbin lead into /usr.
extract() {
  local debs=$1/debs root=$2 folder deb
  for folder in bin lib lib64 sbin; do
    mkdir -p "$root/usr/$folder"
    [[ -e $root/$folder ]] || ln -s "usr/$folder" "$root/$folder"
  done
  (cd "$debs" && apt-get -qq "${apt[@]}" download "${@:3}")
  for deb in "$debs"/*.deb; do
    dpkg-deb --fsys-tarfile "$deb" | tar --extract --keep-directory-symlink --no-same-owner \
      --directory "$root" --exclude=./usr/share/{doc,locale,man} \
      --exclude='*/kernel/'{sound,drivers/{gpu,media,net/ethernet,net/wireless,scsi}}
    rm "$deb"
  done
}

# unpack PACKAGE...: for this machine, with what they need and it lacks.
unpack() {
  say "fetching $*"
  local work apt packages
  mkdir -p "$TOOLS/bin"
  work=$(mktemp -d "$TOOLS/apt.XXXXXX")
  private_apt "$work"
  mapfile -t packages < <(closure "$@")
  extract "$work" "$TOOLS/root" "$@" "${packages[@]}"
  rm -r "$work"
}

# wrap PROGRAM...: puts unpacked programs on the testbed's PATH.
wrap() {
  local program
  for program in "$@"; do
    cat >"$TOOLS/bin/$program" <<WRAPPER
#!/bin/sh
root=\$(dirname "\$0")/../root
LD_LIBRARY_PATH=\$root/usr/lib/$(uname -m)-linux-gnu:\$root/usr/lib exec "\$root/$(cd "$TOOLS/root" && find usr/*bin -name "$program")" "\$@"
WRAPPER
    chmod +x "$TOOLS/bin/$program"
  done
}
