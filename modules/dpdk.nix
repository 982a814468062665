{
  config,
  lib,
  pkgs,
  ...
}: let
  cfg = config.services.offpath.dpdk;
in {
  options.services.offpath.dpdk = {
    enable = lib.mkEnableOption "DPDK's tools and the VFIO driver. No port is taken from the kernel";
    package = lib.mkPackageOption pkgs "dpdk" {};
  };

  config = lib.mkIf cfg.enable {
    boot.kernelModules = ["vfio-pci"];
    environment.systemPackages = [cfg.package pkgs.pciutils];
  };
}
