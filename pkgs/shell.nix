# For `cargo build --release` and `python3 -m offpath` in a checkout. `ci/setup` is for Debian.
pkgs: {
  offpath,
  stack,
  testbed,
  ...
}: let
  python = pkgs.python3.withPackages (it: testbed.dependencies ++ [it.mypy it.pytest it.pytest-timeout]);
in
  pkgs.mkShell {
    inputsFrom = [stack];
    packages = [python] ++ (offpath.override {withLabs = false;}).tools ++ (with pkgs; [alejandra clippy deadnix prometheus ruff rustfmt shellcheck statix]);
    buildInputs = [pkgs.rdma-core];
    # The checkout's `offpath` comes first. The installed package adds the entry point that names the experiments.
    shellHook = ''
      checkout=$(${pkgs.lib.getExe pkgs.gitMinimal} rev-parse --show-toplevel)
      mkdir -p "$checkout/target/python"
      ln -sfn ../../experiments "$checkout/target/python/offpath_experiments"
      export PYTHONPATH=$checkout/testbed:$checkout/target/python:${testbed}/${python.sitePackages}
      export LD_LIBRARY_PATH=${pkgs.lib.makeLibraryPath [pkgs.rdma-core]}
    '';
  }
