# What every server has. Experiments put their baselines' proxies on any of them.
#
# Each role's file sets `services.offpath.role` with a priority of its own, so that they can be combined.
{
  lib,
  pkgs,
  ...
}: {
  imports = [./base.nix];

  environment.systemPackages = with pkgs; [haproxy nginx];
  powerManagement.cpuFreqGovernor = lib.mkDefault "performance";
}
