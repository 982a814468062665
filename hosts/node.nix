# What every server has. Experiments put their baselines' proxies on any of them.
{
  lib,
  pkgs,
  ...
}: {
  imports = [./base.nix];

  environment.systemPackages = with pkgs; [haproxy nginx];
  powerManagement.cpuFreqGovernor = lib.mkDefault "performance";
}
