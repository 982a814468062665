{
  imports = [
    ./dashboard.nix
    ./doca.nix
    ./dpdk.nix
    ./firewall.nix
    ./fstack.nix
    ./heteropod.nix
    ./hugepages.nix
    ./inventory.nix
    ./iommu.nix
    ./k3s.nix
    ./network.nix
    ./rdma.nix
    ./service.nix
    ./ssh.nix
  ];
}
