{
  pkgs,
  revision,
}: rec {
  stack = pkgs.callPackage ./stack.nix {};
  testbed = pkgs.python3Packages.callPackage ./testbed.nix {};
  offpath = pkgs.callPackage ./offpath.nix {inherit stack testbed revision;};
  default = offpath;
}
