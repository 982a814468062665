# Hands the flake's packages to the other modules.
self: {pkgs, ...}: let
  inherit (pkgs.stdenv) buildPlatform hostPlatform;
in {
  # Each of the flake's modules imports this one, and a system may import several of them.
  key = "offpath-packages";

  # The flake's own nixpkgs is sure to have a Rust that is new enough.
  _module.args.offpathPackages =
    if buildPlatform.system == hostPlatform.system
    then self.packages.${hostPlatform.system}
    else import ../pkgs {inherit pkgs self;};
}
