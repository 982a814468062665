# shellcheck shell=bash
# For a check whose argument is a copy of nixpkgs. It gives it `evaluate`, which runs Nix on the flake
# with that copy, and the folder `work`, which holds the store. OFFPATH_NIX names another Nix.

if (($# != 1)) || [[ ! -f $1/nixos/modules/module-list.nix ]]; then
  echo "usage: $0 NIXPKGS_TREE" >&2
  echo "NIXPKGS_TREE must be a checkout of nixpkgs, with nixos/modules/module-list.nix" >&2
  exit 2
fi
tree=$(readlink -f "$1")
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." || exit
ci/setup nix
export PATH=$PWD/target/tools/bin:$PATH

# The store gets tens of thousands of small files, which is slow on a disk.
work=$(mktemp -d -p /dev/shm offpath-flake.XXXXXX)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
# With a small heap, most of the time goes to collecting garbage.
export XDG_CACHE_HOME=$work/cache GC_INITIAL_HEAP_SIZE=3G

# A mirror may have been cut down: modules commented out, and Haskell's package list dropped for its
# size. Only the names of pandoc and ShellCheck matter to an evaluation, so others stand in for them.
if [[ ! -e $tree/pkgs/development/haskell-modules/hackage-packages.nix ]]; then
  echo "This nixpkgs is cut down; evaluating a copy with every module, and without Haskell." >&2
  mkdir "$work/nixpkgs"
  tar -C "$tree" --exclude=./.git -c . | tar -C "$work/nixpkgs" -x
  tree=$work/nixpkgs
  chmod -R u+w "$tree"
  sed -i 's|^  #\./|  ./|' "$tree/nixos/modules/module-list.nix"
  mv "$tree"/pkgs/top-level/{all-packages,all-packages-whole}.nix
  cat >"$tree/pkgs/top-level/all-packages.nix" <<'NIX'
{lib, noSysDirs, config, overlays} @ arguments: res: pkgs: super:
import ./all-packages-whole.nix arguments res pkgs super // rec {
  shellcheck = pkgs.hello // {compiler.bootstrapAvailable = true;};
  shellcheck-minimal = shellcheck;
}
NIX
  echo '{hello}: hello' >"$tree/pkgs/by-name/pa/pandoc/package.nix"
fi

# with_tree_as INPUT ARGUMENT...
with_tree_as() {
  "${OFFPATH_NIX:-nix}" --extra-experimental-features 'nix-command flakes' --store "$work/store" --offline \
    --option build-users-group "" "${@:2}" --no-write-lock-file --override-input "$1" "path:$tree"
}
evaluate() { with_tree_as nixpkgs "$@"; }
