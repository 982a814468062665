# shellcheck shell=bash
# A Nix that can evaluate the flake.

# fetch_nix SUITE NAME: Debian 12's is too old for nixpkgs. A later one runs through its own loader.
fetch_nix() {
  say "fetching the Nix of Debian $1"
  local keyring=/usr/share/keyrings/debian-archive-keyring.gpg work=$TOOLS/$2-apt packages
  [[ -e $keyring ]] || die "install Nix 2.24 or later; it is fetched automatically only on Debian"
  rm -rf "$work" "${TOOLS:?}/$2"
  mkdir -p "$work" "$TOOLS/bin"
  echo "deb [signed-by=$keyring] http://deb.debian.org/debian $1 main" >"$work/sources.list"
  private_apt "$work" -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=/dev/null \
    -o Dir::State::status=/dev/null -o Acquire::Languages=none
  mapfile -t packages < <(closure nix-bin | grep -E '^(nix-bin|zlib|lib)' | grep -v perl)
  extract "$work" "$TOOLS/$2" "${packages[@]}"
  rm -r "$work"
  cat >"$TOOLS/bin/$2" <<WRAPPER
#!/bin/sh
usr=\${0%/*}/../$2/usr name=\${0##*/}
lib=\$usr/lib/$(uname -m)-linux-gnu
# The build hook is Nix itself, which cannot start without that loader.
exec "\$lib"/ld-linux-*.so.? --library-path "\$lib:\$usr/lib" "\$usr/bin/\${name%-unstable}" --option build-hook "" "\$@"
WRAPPER
  chmod +x "$TOOLS/bin/$2"
}

setup_nix() {
  mkdir -p "$TOOLS/bin"
  local version
  version=$(nix --version 2>/dev/null | grep -oE '[0-9]+\.[0-9]+' | head -1) || true
  { [[ -n $version ]] && printf '%s\n' 2.24 "$version" | sort -CV; } ||
    { fetch_nix trixie nix && ln -sf nix "$TOOLS/bin/nix-instantiate"; }
}
