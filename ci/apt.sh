# shellcheck shell=bash
# Debian's packages: installed as root, or unpacked into a folder without it.

# patient COMMAND...: runs apt, again and again while another process holds one of its locks. apt's own
# DPkg::Lock::Timeout does not cover the lock of `update`.
patient() {
  local said status waited=0
  while true; do
    status=0
    { said=$(LC_ALL=C "$@" 2>&1 >&3) || status=$?; } 3>&1
    [[ $status != 0 && $said == *"Could not get lock"* && $waited -lt 1800 ]] || break
    ((waited++)) || say "waiting for apt: ${said%%$'\n'*}"
    sleep 1
  done
  [[ -z $said ]] || echo "$said" >&2
  return "$status"
}

apt_install() {
  has apt-get || die "install $*; it is done automatically only on Debian and Ubuntu"
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  say "installing $*"
  if ! patient "${as_root[@]}" apt-get update -qq ||
    ! patient "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"; then
    die "as root, run: apt-get install $*"
  fi
}

# private_apt WORK [OPTION...]: sets `apt` to options that keep apt's state in WORK, and fills it.
private_apt() {
  mkdir -p "$1/lists/partial" "$1/debs"
  apt=(-o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1" -o Debug::NoLocking=1
    -o Dir::Cache::pkgcache=pkgcache.bin -o "APT::Sandbox::User=$(id -un)" "${@:2}")
  apt-get -qq "${apt[@]}" update
}

# The packages that installing these would bring.
closure() {
  apt-get -qq "${apt[@]}" install --simulate --no-install-recommends "$@" | awk '/^Inst/ { print $2 }'
}

# foreign_apt WORK ARCHITECTURE: the same, for an empty system of any architecture.
foreign_apt() {
  private_apt "$1" -o "APT::Architecture=$2" -o "APT::Architectures=$2" -o Dir::State::status=/dev/null
}

# newest_kernel ARCHITECTURE SERIES: its package.
newest_kernel() {
  apt-cache "${apt[@]}" pkgnames "linux-image-$2." | grep -E "[0-9]-$1\$" | sort -V | tail -1 ||
    die "apt has no Linux $2 for $1; it takes Debian 12's or 13's sources" >&2
}

# download WORK PACKAGE...: prints their files. These are kept, as guests and images share many.
download() {
  local cache=$PWD/target/debs
  mkdir -p "$cache" &&
    (cd "$cache" && flock . apt-get -qq "${apt[@]}" download "${@:2}" >&2) &&
    (cd "$1/debs" && apt-get -qq "${apt[@]}" download --print-uris "${@:2}") |
    while read -r _ file _; do echo "$cache/$file"; done
}

# extract_deb DEB ROOT [TAR_OPTION...]: unpacks instead of installing, which takes no root and
# starts no service. As on an installed system, /bin, /lib and /sbin lead into /usr.
extract_deb() {
  local folder
  for folder in bin lib lib64 sbin; do
    [[ -e $2/$folder ]] || { mkdir -p "$2/usr/$folder" && ln -s "usr/$folder" "$2/$folder"; }
  done
  dpkg-deb --fsys-tarfile "$1" | tar --extract --keep-directory-symlink --no-same-owner \
    --directory "$2" --exclude=./usr/share/{locale,man} \
    --exclude='*/kernel/'{sound,net/{mac80211,wireless},drivers/{gpu,media,net/wireless}} "${@:3}"
}

# extract WORK ROOT PACKAGE...: without what only real hardware needs.
extract() {
  local debs deb
  debs=$(download "$1" "${@:3}")
  while read -r deb; do
    extract_deb "$deb" "$2" --exclude=./usr/share/doc --exclude='*/kernel/drivers/'{net/ethernet,scsi}
  done <<<"$debs"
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

# wrap PROGRAM...: puts unpacked programs on the testbed's PATH, from WRAPPED_FROM if that is set.
wrap() {
  local program
  for program in "$@"; do
    # shellcheck disable=SC2086
    cat >"$TOOLS/bin/$program" <<WRAPPER
#!/bin/sh
root=\$(dirname "\$0")/../root
LD_LIBRARY_PATH=\$root/usr/lib/$(uname -m)-linux-gnu:\$root/usr/lib exec "\$root/$(cd "$TOOLS/root" && find ${WRAPPED_FROM:-usr/*bin} -name "$program")" "\$@"
WRAPPER
    chmod +x "$TOOLS/bin/$program"
  done
}
