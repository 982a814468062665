{
  pkgs,
  self,
}: rec {
  stack = pkgs.callPackage ./stack.nix {dpdk = (import ./tools.nix pkgs).sharedDpdk;};
  daemons = pkgs.callPackage ./stack.nix {withBenchmarks = false;};
  container = pkgs.callPackage ./container.nix {inherit daemons;};
  units = pkgs.callPackage ./units.nix {};
  testbed = pkgs.python3Packages.callPackage ./testbed.nix {};
  offpath = pkgs.callPackage ./offpath.nix {
    inherit stack testbed;
    revision = self.rev or self.dirtyRev or null;
  };
  default = offpath;
}
