# What NixOS's firewall lets in. k3s, HeteroPod and SSH add their own ports.
{
  config,
  lib,
  ...
}: let
  cfg = config.services.offpath;
  inherit (cfg.facts) inventory isDpu served;
  cluster =
    inventory.cluster
    or {
      port = 7400;
      metrics_port = 7409;
      listen = null;
    };

  # Cables that only the cluster's own machines are on.
  private = lib.concatMap (it: lib.catAttrs "interface" (lib.attrValues (removeAttrs it.ports ["external"]))) (lib.attrValues served);
  chosenPort = lib.toIntBase10 (lib.last (lib.splitString ":" cluster.listen));
in {
  options.services.offpath = {
    openFirewall = lib.mkEnableOption "the firewall's ports for the fabric, the gateway, the metrics, k3s and experiments";

    gatewayPorts = lib.mkOption {
      type = lib.types.listOf lib.types.port;
      default = lib.optionals (!isDpu) (
        if cluster.listen == null
        then [80 443 8080 8443]
        else [chosenPort]
      );
      defaultText = lib.literalMD "that of `cluster.listen`, or else 80, 443, 8080 and 8443; none on a DPU";
      description = "The ports on which clients can reach an app's gateway.";
    };
  };

  config.networking.firewall = lib.mkIf cfg.openFirewall {
    trustedInterfaces = lib.unique (private ++ lib.optional isDpu "tmfifo_net0");
    # A machine on several networks may be asked on one for its address on another.
    checkReversePath = lib.mkDefault "loose";
    allowedTCPPorts = lib.range cluster.port (lib.min 65535 (cluster.port + 3)) ++ [cluster.metrics_port] ++ cfg.gatewayPorts;
    allowedTCPPortRanges = [
      {
        from = 20000;
        to = 29999;
      }
    ];
    # Soft-RoCE's.
    allowedUDPPorts = [4791];
  };
}
