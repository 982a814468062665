# nixpkgs, with the few tools that it has in another shape than Offpath needs.
pkgs: let
  only = name: path:
    pkgs.linkFarm name [
      {
        name = "bin/${name}";
        inherit path;
      }
    ];
in
  pkgs
  // {
    # Its other names would hide the real programs.
    busyboxAlone = only "busybox" "${pkgs.pkgsStatic.busybox}/bin/busybox";
    dockerRegistry = only "docker-registry" "${pkgs.distribution}/bin/registry";
    # testpmd and the lambda runtime load its drivers by name.
    sharedDpdk = pkgs.dpdk.override {shared = true;};
  }
