# shellcheck shell=bash
# A Nix as recent as users have.

setup_nix-unstable() { [[ -e $TOOLS/bin/nix-unstable ]] || fetch_nix unstable nix-unstable; }
