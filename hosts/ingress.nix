# Runs the gateway.
{lib, ...}: {
  imports = [./node.nix];

  services.offpath.role = lib.mkOverride 1102 "ingress";

  # Thousands of clients connect at the same moment.
  boot.kernel.sysctl = {
    "net.core.somaxconn" = lib.mkDefault 65535;
    "net.ipv4.tcp_max_syn_backlog" = lib.mkDefault 65535;
  };
}
