# A `python3` that can import `offpath.function`, without the testbed's large dependencies.
{
  lib,
  python3,
  rdma-core,
  runCommand,
  daemons,
}: let
  library = python3.pkgs.toPythonModule (runCommand "offpath-function" {} ''
    mkdir -p $out/${python3.sitePackages}
    cp -r ${../testbed/offpath} $out/${python3.sitePackages}/offpath
  '');
in
  python3.buildEnv.override {
    extraLibs = [library];
    makeWrapperArgs = ["--set-default" "OFFPATH_BIN_DIR" "${daemons}/bin"] ++ ["--suffix" "LD_LIBRARY_PATH" ":" (lib.makeLibraryPath [rdma-core])];
  }
