# shellcheck shell=bash
# A Nix that can evaluate the flake.

# Debian 12's Nix is too old for nixpkgs. Debian 13's runs through its own loader.
fetch_nix() {
  say "fetching Nix"
  local keyring=/usr/share/keyrings/debian-archive-keyring.gpg work=$TOOLS/nix-apt packages
  [[ -e $keyring ]] || die "install Nix 2.24 or later; it is fetched automatically only on Debian"
  rm -rf "$work" "$TOOLS/nix"
  mkdir -p "$work"
  echo "deb [signed-by=$keyring] http://deb.debian.org/debian trixie main" >"$work/sources.list"
  private_apt "$work" -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=/dev/null \
    -o Dir::State::status=/dev/null -o Acquire::Languages=none
  mapfile -t packages < <(closure nix-bin | grep -E '^(nix-bin|zlib|lib)' | grep -v perl)
  extract "$work" "$TOOLS/nix" "${packages[@]}"
  rm -r "$work"
  cat >"$TOOLS/bin/nix" <<WRAPPER
#!/bin/sh
usr=\$(dirname "\$0")/../nix/usr
lib=\$usr/lib/$(uname -m)-linux-gnu
# The build hook is Nix itself, which cannot start without that loader.
exec "\$lib"/ld-linux-*.so.? --library-path "\$lib:\$usr/lib" "\$usr/bin/\${0##*/}" --option build-hook "" "\$@"
WRAPPER
  chmod +x "$TOOLS/bin/nix"
  ln -sf nix "$TOOLS/bin/nix-instantiate"
}

setup_nix() {
  mkdir -p "$TOOLS/bin"
  local version
  version=$(nix --version 2>/dev/null | grep -oE '[0-9]+\.[0-9]+' | head -1) || true
  { [[ -n $version ]] && printf '%s\n' 2.24 "$version" | sort -CV; } || fetch_nix
}
