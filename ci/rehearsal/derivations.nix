# What ci/check-apps needs to know of the flake's packages.
packages: let
  inherit (packages) offpath stack testbed;
  script = it: {
    inherit (it) text;
    program = "${it}/bin/${it.name}";
  };
in {
  stack = {
    inherit (stack) cargoBuildFeatures cargoBuildFlags postInstall;
    out = "${stack}";
    source = "${stack.src}";
  };
  testbed = {
    source = "${testbed.src}";
    buildSystem = map (it: it.pname) testbed.build-system;
    dependencies = map (it: it.pname) testbed.dependencies;
  };
  # Naming it copies it to the store.
  data = "${offpath.data}";
  apps = builtins.mapAttrs (_: script) (offpath.apps // {default = offpath;});
}
