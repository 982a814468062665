# Makes the load, and can run the experiments itself.
{offpathPackages, ...}: {
  imports = [./node.nix];

  environment.systemPackages = [offpathPackages.offpath];
}
