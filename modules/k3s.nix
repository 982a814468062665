# One k3s cluster of every node and DPU, whose server is the control node.
{
  config,
  lib,
  pkgs,
  ...
}: let
  inherit (import ./lib/address.nix) endpoint isIp;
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
        # They would take ports and CPU time from what is being measured.
        disable = ["metrics-server" "servicelb" "traefik"];
        extraFlags = lib.optional (control != null) "--tls-san=${control.address}";
      })
      (lib.mkIf (!cfg.k3s.isServer) {
        role = "agent";
        serverAddr = lib.mkIf (control != null) "https://${endpoint control.address 6443}";
      })
      (lib.mkIf isDpu {
        nodeLabel = ["offpath/dpu=${cfg.role}"];
        nodeTaint = ["offpath/dpu=${cfg.role}:PreferNoSchedule"];
      })
    ];

    systemd = {
      paths.k3s = {
        wantedBy = ["multi-user.target"];
        pathConfig.PathChanged = [token machineFile];
      };

      services.k3s = {
        unitConfig.ConditionFileNotEmpty = [token machineFile];
        preStart = ''
          name=$(tr -cd 'A-Za-z0-9-' <${machineFile} | tr '[:upper:]' '[:lower:]')
          echo "node-name: '$name'" >${ownConfig}
          case $name in
          ${lib.concatLines (lib.mapAttrsToList (name: ip: "'${name}') echo \"node-ip: '${ip}'\" >>${ownConfig} ;;") ips)}
          esac

          # The server refuses a known name with a new password, which k3s would draw at each boot from RAM.
          mkdir -p /etc/rancher/node
          if [ ! -s /etc/rancher/node/password ]; then
            (umask 077 && { echo "$name"; cat ${token}; } | sha256sum | cut -c -32 >/etc/rancher/node/password)
          fi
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
