# One k3s cluster of every node and DPU, whose server is the control node.
{
  config,
  lib,
  pkgs,
  ...
}: let
  inherit (import ./lib/address.nix) endpoint isIp;
  inherit (import ./lib/k3s.nix {inherit lib;}) flags table;
  cfg = config.services.offpath;
  inherit (cfg.facts) control isDpu served;

  token = "/etc/offpath/secrets/k3s-token";
  machineFile = "/etc/offpath/machine";
  ownConfig = "/run/offpath-k3s.yaml";
  # Otherwise k3s takes the address of the default route, which is the same on every DPU's link.
  ips = lib.filterAttrs (_: it: isIp it && !lib.hasPrefix "127." it) (lib.mapAttrs (_: it: it.address) served);
  links = lib.unique (lib.remove null (lib.mapAttrsToList (_: it: it.ports.link.interface or null) served));
in {
  options.services.offpath.k3s = {
    enable = lib.mkEnableOption "membership of the cluster's k3s, from when `offpath deploy` delivers its token";

    isServer = lib.mkOption {
      type = lib.types.bool;
      default = cfg.role == "control" || cfg.machine != null && lib.elem "control" (served.${cfg.machine}.roles or []);
      defaultText = lib.literalMD "whether this is the control node";
      description = "Whether this machine is the server, or an agent.";
    };
  };

  config = lib.mkIf cfg.k3s.enable {
    assertions = [
      {
        assertion = cfg.k3s.isServer || control != null;
        message = "services.offpath.k3s has no server to join; give a node of the inventory the role `control`.";
      }
    ];

    services.k3s = lib.mkMerge [
      {
        enable = true;
        tokenFile = token;
        configPath = ownConfig;
        # A DPU seldom has a way to a registry.
        images = [pkgs.k3s.airgap-images];
      }
      (lib.mkIf cfg.k3s.isServer {
        role = "server";
        extraFlags = flags "server" {} ++ lib.optionals (control != null) (flags "control" {control = control.address;});
      })
      (lib.mkIf (!cfg.k3s.isServer) {
        role = "agent";
        serverAddr = lib.mkIf (control != null) (lib.head (table "agent" {control_host = lib.removeSuffix ":" (endpoint control.address "");}).server);
      })
      (lib.mkIf isDpu {extraFlags = flags "dpu" {model = cfg.role;};})
    ];

    systemd = {
      paths.k3s = {
        wantedBy = ["multi-user.target"];
        pathConfig.PathChanged = [token machineFile];
      };

      services.k3s = {
        unitConfig.ConditionFileNotEmpty = [token machineFile];
        preStart = ''
          name=$(${pkgs.runtimeShell} ${../pkgs/k3s/offpath-k3s-identity})
          echo "node-name: '$name'" >${ownConfig}
          case $name in
          ${lib.concatLines (lib.mapAttrsToList (name: ip: "'${name}') echo \"node-ip: '${ip}'\" >>${ownConfig} ;;") ips)}
          esac
        '';
      };
    };

    # A DPU with no cable in its management port reaches the server through its host.
    environment.etc."systemd/network/20-offpath-tmfifo.network.d/route.conf" = lib.mkIf isDpu {
      text = lib.generators.toINI {} {
        Route = {
          Gateway = "192.168.100.1";
          Metric = 4096;
        };
      };
    };

    networking = {
      nat = lib.mkIf (links != []) {
        enable = true;
        internalInterfaces = links;
      };
      firewall = lib.mkIf cfg.openFirewall {
        allowedTCPPorts = [10250] ++ lib.optional cfg.k3s.isServer 6443;
        allowedUDPPorts = [8472];
        trustedInterfaces = ["cni0" "flannel.1"];
      };
    };
  };
}
