# The k3s server, and the dashboard of the whole cluster.
{
  config,
  lib,
  offpathPackages,
  ...
}: let
  inherit (import ../modules/lib/address.nix) endpoint;
  inherit (config.services.offpath.facts) inventory machines;
in {
  imports = [./node.nix];

  environment.systemPackages = [(offpathPackages.offpath.override {withLabs = false;})];

  services.offpath = {
    role = lib.mkOverride 1100 "control";
    k3s = {
      enable = lib.mkOverride 900 true;
      isServer = true;
    };
    dashboard = {
      enable = lib.mkDefault true;
      apps = lib.optionalAttrs (inventory != null) {
        ${inventory.cluster.name} = lib.mapAttrsToList (_: it: endpoint it.address inventory.cluster.metrics_port) machines;
      };
    };
  };
}
