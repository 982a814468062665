# The `offpath` command, with all that it starts.
{
  lib,
  writeShellApplication,
  python3,
  ansible,
  curl,
  dpdk,
  haproxy,
  iproute2,
  llvmPackages,
  memcached,
  nftables,
  nginx,
  nodejs-slim,
  openssh,
  postgresql,
  redis,
  runc,
  sockperf,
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
    fileset = lib.fileset.unions [../dashboards ../examples ../hosts/ansible ../kubernetes ../stack/sched/rtl ../Cargo.lock ../flake.lock];
  };
  # The wrapped clang would add this machine's flags to those of RISC-V kernels and lambdas.
  simulation = [llvmPackages.clang-unwrapped llvmPackages.lld stdenv.cc yosys];
  heteropod = [curl iproute2 memcached nftables nodejs-slim postgresql redis sockperf];
  tools = [ansible dpdk haproxy nginx runc util-linux wrk] ++ simulation ++ heteropod;
in
  writeShellApplication {
    name = "offpath";
    runtimeInputs = [python] ++ tools;
    runtimeEnv =
      {
        OFFPATH_BIN_DIR = "${stack}/bin";
        OFFPATH_ROOT = "${data}";
      }
      // lib.optionalAttrs (revision != null) {OFFPATH_REVISION = revision;};
    text = ''
      # The machine's own ssh comes first, as its configuration may be in a dialect.
      export PATH=$PATH:${lib.makeBinPath [openssh]}
      exec python3 -P -m offpath "$@"
    '';
    passthru = {inherit tools;};
    meta = {inherit (testbed.meta) description license platforms;};
  }
