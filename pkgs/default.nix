{
  pkgs,
  self,
}: rec {
  stack = pkgs.callPackage ./stack.nix {};
  daemons = stack.override {withBenchmarks = false;};
  container = pkgs.callPackage ./container.nix {inherit daemons;};
  units = pkgs.callPackage ./units.nix {};
  testbed = pkgs.python3Packages.callPackage ./testbed.nix {};
  offpath = pkgs.callPackage ./offpath.nix {
    inherit stack testbed;
    revision = self.rev or self.dirtyRev or null;
  };
  default = offpath;
}
