# HeteroPod on the cluster's k3s: the CNI plugin and the image on every node, and on the server the
# manifests and the scheduler's extender.
{
  config,
  lib,
  offpathPackages,
  pkgs,
  ...
}: let
  inherit (lib) mkOption types;
  inherit (import ./lib/address.nix) endpoint;
  inherit (import ./lib/k3s.nix {inherit lib;}) flags;
  cfg = config.services.offpath;
  inherit (cfg.facts) isDpu machines served;
  inherit (cfg.heteropod) extender;

  linkPort = 7479;
  extenderPort = 7410;
  dpus = cfg.facts.k3sDpus;
  hasExtender = lib.elem extender dpus;
  runsExtender = hasExtender && served ? ${extender};

  # One of the files in kubernetes/, with what is this cluster's own.
  filledIn = name: changes: let
    text = builtins.readFile (../kubernetes + "/${name}");
  in
    pkgs.writeText (baseNameOf name) (lib.replaceStrings (lib.attrNames changes) (lib.attrValues changes) text);
  manifest = name: lib.nameValuePair "offpath-${name}" {source = filledIn name {};};
  scheduler = filledIn "scheduler/config.yaml" {
    KUBECONFIG = "/var/lib/rancher/k3s/server/cred/scheduler.kubeconfig";
    ${endpoint "DPU_ADDRESS" extenderPort} = endpoint machines.${extender}.k3sAddress extenderPort;
  };
  lines = file: lib.filter (it: it != "" && !lib.hasPrefix "#" it) (lib.splitString "\n" (builtins.readFile file));
in {
  options.services.offpath.heteropod = {
    enable = lib.mkEnableOption "pods that are split across a host and its DPU, on the cluster's k3s";

    image = mkOption {
      type = types.package;
      default = offpathPackages.container.override {daemons = cfg.package;};
      defaultText = lib.literalMD "the flake's `container`, with `services.offpath.package` in it";
      description = "The image that the manifests run, which k3s imports as it starts.";
    };

    extender = mkOption {
      type = types.nullOr types.str;
      default = lib.head (dpus ++ [null]);
      defaultText = lib.literalMD "the inventory's first DPU";
      apply = lib.mapNullable lib.toLower;
      example = "worker2-dpu";
      description = "The DPU that scores nodes for the scheduler. With none, the scheduler is k3s's own.";
    };
  };

  config = lib.mkIf cfg.heteropod.enable {
    assertions = [
      {
        assertion = cfg.enable && cfg.k3s.enable;
        message = "services.offpath.heteropod runs on k3s; turn services.offpath.k3s.enable on too.";
      }
      {
        assertion = extender == null || hasExtender;
        message = ''
          services.offpath.heteropod.extender is "${toString extender}", but the inventory's DPUs are [${lib.concatStringsSep ", " dpus}].
        '';
      }
    ];

    boot.kernelModules = lines ../pkgs/heteropod/modules.conf;

    # k3s keeps this folder for plugins, from one of its releases to the next.
    systemd.tmpfiles.settings.offpath-cni."/var/lib/rancher/k3s/data/cni/offpath-netns"."L+" = {
      argument = lib.getExe' cfg.package "offpath-netns";
    };

    services.k3s = lib.mkMerge [
      {
        images = [cfg.heteropod.image];
        extraFlags = flags "heteropod" {cni_chain = ../pkgs/heteropod/flannel.conflist;} ++ lib.optionals runsExtender (flags "extender" {});
      }
      (lib.mkIf cfg.k3s.isServer {
        manifests = lib.listToAttrs (map manifest (lib.filter (lib.hasSuffix ".yaml") (lib.attrNames (builtins.readDir ../kubernetes))));
        extraFlags = lib.optionals hasExtender (flags "scheduler" {inherit scheduler;});
      })
    ];

    networking.firewall = lib.mkIf cfg.openFirewall {
      allowedTCPPorts = lib.optional isDpu linkPort ++ lib.optional runsExtender extenderPort;
      allowedUDPPorts = [linkPort];
    };
  };
}
