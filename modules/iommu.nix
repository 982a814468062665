{
  config,
  lib,
  pkgs,
  ...
}: let
  cfg = config.services.offpath.iommu;
in {
  options.services.offpath.iommu.enable =
    lib.mkEnableOption "the IOMMU in pass-through mode: VFIO can use it, and the kernel's own DMA pays nothing for it";

  config = lib.mkIf cfg.enable {
    # AMD's and Arm's are on unless they are turned off.
    boot.kernelParams = ["iommu.passthrough=1"] ++ lib.optional pkgs.stdenv.hostPlatform.isx86_64 "intel_iommu=on";
  };
}
