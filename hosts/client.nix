# Makes the load, and can run the experiments itself.
{
  lib,
  offpathPackages,
  ...
}: {
  imports = [./node.nix];

  services.offpath.role = lib.mkOverride 1103 "client";
  environment.systemPackages = [(offpathPackages.offpath.override {withLabs = false;})];
}
