# offpath.service, which runs this machine's part of the app that `offpath deploy` delivers.
{
  config,
  lib,
  offpathPackages,
  pkgs,
  ...
}: let
  inherit (lib) mkOption types;
  inherit (offpathPackages) units;
  cfg = config.services.offpath;

  python = pkgs.callPackage ../pkgs/function-python.nix {daemons = cfg.package;};
  dropIns = pkgs.linkFarm "offpath-drop-ins" (map (path: {
      name = "lib/systemd/system/offpath.service.d/${baseNameOf path}";
      inherit path;
    })
    cfg.dropIns);
in {
  options.services.offpath = {
    enable = lib.mkEnableOption "Offpath's service, which starts once it has a name, a key and an app";

    package = mkOption {
      type = types.package;
      default = offpathPackages.daemons.override cfg.buildArguments;
      defaultText = lib.literalMD "the flake's `daemons`, with DOCA and F-Stack if they are given";
      description = "`offpathd`, the library for functions and the examples.";
    };

    skMsg.enable = lib.mkEnableOption "the privileges that an app needs for the eBPF SK_MSG channel";

    containers.enable = lib.mkEnableOption "runc and the namespaces that cold, warm and fork starts need";

    buildArguments = mkOption {
      type = types.attrsOf types.raw;
      default = {};
      internal = true;
      description = "For pkgs/stack.nix.";
    };

    dropIns = mkOption {
      type = types.listOf types.path;
      default = [];
      internal = true;
      description = "Files of pkgs/systemd that extend offpath.service.";
    };
  };

  config = lib.mkIf cfg.enable {
    users = {
      groups.offpath = {};
      users.offpath = {
        isSystemUser = true;
        group = "offpath";
        home = "/var/lib/offpath-data";
      };
    };

    services = {
      offpath.dropIns =
        lib.optional cfg.skMsg.enable ../pkgs/systemd/sk-msg.conf
        ++ lib.optional cfg.containers.enable ../pkgs/systemd/containers.conf;
      udev.packages = [units];
    };

    systemd = {
      packages = [units dropIns];
      tmpfiles.packages = [units];
      paths.offpath.wantedBy = ["multi-user.target"];
      services.offpath = {
        wantedBy = ["multi-user.target"];
        # A function's command may be anything that is installed.
        path = [cfg.package python "/run/current-system/sw"] ++ lib.optional cfg.containers.enable pkgs.runc;
        serviceConfig.ExecSearchPath = "${cfg.package}/bin";
      };
    };

    # Ansible and the experiments need Python too.
    environment.systemPackages = [cfg.package python];
  };
}
