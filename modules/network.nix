{
  config,
  lib,
  ...
}: let
  cfg = config.services.offpath;
  inherit (cfg.facts) isDpu served;

  shared = files: lib.listToAttrs (map (source: lib.nameValuePair "systemd/network/${baseNameOf source}" {inherit source;}) files);

  # `offpath deploy` writes the like on a machine that has no name built in.
  network = name: port:
    lib.nameValuePair "10-offpath-${name}" {
      name = port.interface;
      address = [port.address];
      # A host's port has no carrier until its DPU is up.
      networkConfig.ConfigureWithoutCarrier = true;
      linkConfig = {RequiredForOnline = "no";} // lib.optionalAttrs (port.mtu != null) {MTUBytes = toString port.mtu;};
    };
in {
  options.services.offpath.network.enable = lib.mkEnableOption "systemd-networkd, with the inventory's addresses, and DHCP on every other port";

  config = lib.mkIf cfg.network.enable {
    networking = {
      useNetworkd = true;
      useDHCP = false;
    };
    environment.etc = shared ([../pkgs/systemd/image/80-offpath-dhcp.network]
      ++ lib.optionals isDpu [
        ../pkgs/systemd/bluefield/10-offpath-tmfifo.link
        ../pkgs/systemd/bluefield/11-offpath-tmfifo-virtual.link
        ../pkgs/systemd/bluefield/20-offpath-tmfifo.network
        ../pkgs/systemd/bluefield/20-offpath-eswitch.network
      ]);
    systemd.network = {
      wait-online.anyInterface = true;
      networks = lib.mkIf (cfg.machine != null) (lib.mapAttrs' network (served.${cfg.machine}.ports or {}));
    };
  };
}
