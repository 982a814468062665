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
  # Otherwise k3s takes the address of the default route.
  ips = lib.filterAttrs (_: it: it != null && isIp it && !lib.hasPrefix "127." it) (lib.mapAttrs (_: it: it.k3sAddress) served);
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
      {
        assertion = cfg.facts.canJoinK3s;
        message = "services.offpath.k3s: the DPUs share no network with the other nodes; give every node that is not only a client a `fabric` address, or each DPU an `address`.";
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
        extraFlags =
          flags "server" {}
          ++ lib.optionals (control != null) (flags "control" {
            control = control.address;
            control_inside = control.k3sAddress;
          });
      })
      (lib.mkIf (!cfg.k3s.isServer) {
        role = "agent";
        serverAddr = lib.mkIf (control != null) (lib.head (table "agent" {control_host = lib.removeSuffix ":" (endpoint control.k3sAddress "");}).server);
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
        path = [pkgs.iproute2];
        preStart = ''
          name=$(${pkgs.runtimeShell} ${../pkgs/k3s/offpath-k3s-identity})
          echo "node-name: '$name'" >${ownConfig}
          case $name in
          ${lib.concatLines (lib.mapAttrsToList (name: ip: "'${name}') ip='${ip}' ;;") ips)}
          *) exit 0 ;;
          esac
          interface=$(${pkgs.runtimeShell} ${../pkgs/k3s/offpath-k3s-interface} "$ip")
          printf "node-ip: '%s'\nflannel-iface: '%s'\n" "$ip" "$interface" >>${ownConfig}
        '';
      };
    };

    networking.firewall = lib.mkIf cfg.openFirewall {
      allowedTCPPorts = [10250] ++ lib.optional cfg.k3s.isServer 6443;
      allowedUDPPorts = [8472];
      trustedInterfaces = ["cni0" "flannel.1"];
    };
  };
}
