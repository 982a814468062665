# What every system of a lab has, on a node or on a DPU.
{
  config,
  lib,
  modulesPath,
  pkgs,
  ...
}: let
  inherit (lib) mkDefault;
  cfg = config.services.offpath;
  # `offpath deploy` keeps such a machine out of k3s.
  isOnlyClient = cfg.role == "client" && lib.all (it: it.roles == ["client"]) (lib.attrValues cfg.facts.served);
in {
  imports = [../modules "${modulesPath}/profiles/minimal.nix"];

  services.offpath = {
    enable = true;
    dpdk.enable = mkDefault true;
    heteropod.enable = mkDefault (cfg.k3s.enable && cfg.facts.k3sDpus != []);
    iommu.enable = mkDefault true;
    k3s.enable = mkDefault (cfg.facts.control != null && !isOnlyClient && cfg.facts.canJoinK3s);
    network.enable = mkDefault true;
    openFirewall = mkDefault true;
    rdma = {
      enable = mkDefault true;
      softRoce.enable = mkDefault true;
    };
    ssh.enable = mkDefault true;
  };

  # After a machine's own name, and before NixOS's default.
  networking.hostName = lib.mkOverride 1100 "offpath-${cfg.role}";

  users = {
    mutableUsers = mkDefault false;
    # An inventory with no key gets a warning instead.
    allowNoPasswordLogin = true;
  };

  boot.initrd.systemd.enable = true;
  environment.systemPackages = with pkgs; [ethtool numactl wrk];
  system.stateVersion = mkDefault "26.05";
}
