# Runs functions, and looks after its BlueField.
{
  config,
  lib,
  pkgs,
  ...
}: let
  inherit (config.services.offpath.facts) machines served;
  hasBlueField = name: lib.any (lib.hasPrefix "bluefield") (machines."${name}-dpu".roles or []);
in {
  imports = [./node.nix];

  # For Swift's containers.
  environment.systemPackages = [pkgs.runc];

  # A function that was compiled for another distribution needs its loader.
  programs.nix-ld = {
    enable = lib.mkDefault true;
    libraries = [config.services.offpath.package];
  };

  services.offpath.role = lib.mkOverride 1101 "worker";
  services.rshim.enable = lib.mkDefault (lib.any hasBlueField (lib.attrNames served));
}
