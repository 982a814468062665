# The `offpath` command, with all that it starts.
{
  lib,
  writeShellApplication,
  python3,
  haproxy,
  llvmPackages,
  nginx,
  stdenv,
  util-linux,
  wrk,
  yosys,
  stack,
  testbed,
  revision,
}: let
  # Python functions run in this environment too, so they can import the library.
  python = python3.withPackages (_: [testbed]);
  data = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.unions [../dashboards ../examples ../stack/sched/rtl ../Cargo.lock ../flake.lock];
  };
  # The wrapped clang would add this machine's flags to the RISC-V kernels'.
  simulation = [llvmPackages.clang-unwrapped llvmPackages.lld stdenv.cc yosys];
in
  writeShellApplication {
    name = "offpath";
    runtimeInputs = [python haproxy nginx util-linux wrk] ++ simulation;
    runtimeEnv =
      {
        OFFPATH_BIN_DIR = "${stack}/bin";
        OFFPATH_ROOT = "${data}";
      }
      // lib.optionalAttrs (revision != null) {OFFPATH_REVISION = revision;};
    text = ''exec python3 -P -m offpath "$@"'';
    meta = {inherit (testbed.meta) description license platforms;};
  }
