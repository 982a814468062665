self: final: _: let
  packages = import ./. {
    inherit self;
    pkgs = final;
  };
in {
  inherit (packages) offpath;
  offpath-container = packages.container;
  offpath-daemons = packages.daemons;
  offpath-stack = packages.stack;
  offpath-testbed = packages.testbed;
  offpath-units = packages.units;
}
