# What both BlueFields have.
{
  offpathPackages,
  pkgs,
  ...
}: let
  inherit (offpathPackages) units;
  scripts = "${units}/bin";
in {
  imports = [./dpu.nix ./bfb.nix];

  boot = {
    # The console, so that a failure in the initramfs shows on the host.
    initrd.kernelModules = ["virtio_console" "virtio_net" "mlxbf_tmfifo"];
    kernelModules = ["mlxbf_bootctl" "mlxbf_pmc" "mlxbf_gige" "mlx5_core" "dw_mmc-bluefield" "sdhci-of-dwcmshc"];

    # What `offpath bfb pack --install` adds to the initramfs would go with it.
    initrd.systemd.services.offpath-keep-installer = {
      requiredBy = ["initrd.target"];
      before = ["initrd.target"];
      unitConfig = {
        ConditionPathExists = "/offpath-install";
        RequiresMountsFor = "/sysroot";
      };
      serviceConfig = {
        Type = "oneshot";
        RemainAfterExit = true;
        ExecStart = "/bin/cp -a /offpath-install /sysroot/";
      };
    };
  };

  services.offpath.dropIns = [../pkgs/systemd/bluefield/root.conf];

  systemd.services = {
    offpath-switchdev = {
      wantedBy = ["multi-user.target"];
      path = [pkgs.iproute2];
      serviceConfig.ExecSearchPath = scripts;
    };
    offpath-console.wantedBy = ["multi-user.target"];
    offpath-ready = {
      wantedBy = ["multi-user.target"];
      path = [units];
      serviceConfig.ExecSearchPath = scripts;
    };
    offpath-install = {
      wantedBy = ["multi-user.target"];
      path = [units] ++ (with pkgs; [efibootmgr mtools util-linux]);
      serviceConfig.ExecSearchPath = scripts;
    };
  };
}
