# Runs the gateway.
{lib, ...}: {
  imports = [./node.nix];

  # Thousands of clients connect at the same moment.
  boot.kernel.sysctl = {
    "net.core.somaxconn" = lib.mkDefault 65535;
    "net.ipv4.tcp_max_syn_backlog" = lib.mkDefault 65535;
  };
}
