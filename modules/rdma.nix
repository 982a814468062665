{
  config,
  lib,
  offpathPackages,
  pkgs,
  ...
}: let
  cfg = config.services.offpath.rdma;
in {
  options.services.offpath.rdma = {
    enable = lib.mkEnableOption "RDMA from user space: rdma-core, its drivers, and no limit on locked memory";

    softRoce.enable = lib.mkEnableOption "an RDMA device in software on each virtio port, if this is a virtual machine";
  };

  config = lib.mkIf cfg.enable {
    boot.kernelModules = ["ib_uverbs" "rdma_ucm" "mlx5_ib"];
    environment.systemPackages = [pkgs.rdma-core];

    # Registering a pool locks it, also in an experiment that was started over SSH.
    security.pam.loginLimits = [
      {
        domain = "*";
        item = "memlock";
        value = "unlimited";
      }
    ];

    services.udev.extraRules = lib.mkIf cfg.softRoce.enable (builtins.readFile ../pkgs/systemd/image/71-offpath-soft-roce.rules);
    systemd = lib.mkIf cfg.softRoce.enable {
      packages = [offpathPackages.units];
      services."offpath-soft-roce@".serviceConfig.ExecSearchPath = "${pkgs.iproute2}/bin";
    };
  };
}
