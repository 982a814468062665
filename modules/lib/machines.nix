# An inventory's nodes and DPUs in one shape, by the names that /etc/offpath/machine holds.
# A DPU's only role is its model.
{nodes, ...}: let
  inherit (import ./address.nix) ipOf;

  # k3s runs on one network: management, unless some DPU has no port there and all are on the fabric.
  members = builtins.filter (it: it.roles != ["client"]) (builtins.attrValues nodes);
  isOnFabric = builtins.all (it: it.fabric != null) members && builtins.any (it: it.dpu != null && it.dpu.address == null) members;
  k3sAddress = machine:
    if isOnFabric && machine.fabric != null
    then ipOf machine.fabric.address
    else machine.address;

  # The ports that the machine must give an address itself.
  configured = ports:
    removeAttrs ports (builtins.filter (name: ports.${name}.interface or null == null) (builtins.attrNames ports));

  describe = name: node: let
    inherit (node) dpu;
    linkEnd = interface: address: {
      inherit interface address;
      mtu = null;
    };
    host = {
      inherit name;
      value = {
        inherit (node) roles address ssh_port ssh_user memory hugepages;
        k3sAddress = k3sAddress node;
        ports = configured {
          inherit (node) fabric external;
          link = linkEnd (dpu.link.interface or null) dpu.link.host;
        };
      };
    };
    itsDpu = {
      name = "${name}-dpu";
      value = {
        inherit (dpu) ssh_port ssh_user memory hugepages;
        roles = [dpu.model];
        k3sAddress = k3sAddress dpu;
        # Every DPU has the same address on its link, so that one cannot stand for it.
        address =
          if dpu.address == null
          then ipOf dpu.fabric.address
          else dpu.address;
        ports = configured {inherit (dpu) fabric;};
      };
    };
  in
    if dpu == null
    then [host]
    else [host itsDpu];
in
  builtins.listToAttrs (builtins.concatLists (builtins.attrValues (builtins.mapAttrs describe nodes)))
