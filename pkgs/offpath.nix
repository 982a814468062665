# The `offpath` command, with all that it starts.
{
  lib,
  writeShellApplication,
  python3,
  openssh,
  pkgs,
  rdma-core,
  stack,
  stdenv,
  testbed,
  revision,
  # QEMU with its guests, and a throwaway Kubernetes.
  withLabs ? stdenv.hostPlatform.isx86_64,
}: let
  # Python functions run in this environment too, so they can import the library.
  python = python3.buildEnv.override {
    extraLibs = [testbed];
    makeWrapperArgs = ["--suffix" "LD_LIBRARY_PATH" ":" (lib.makeLibraryPath [rdma-core])];
  };
  guests = pkgs.callPackage ./guests.nix {inherit stack;};
  data = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.unions [../ci/prerequisites.toml ../dashboards ../examples ../hosts/ansible ../kubernetes ../stack/base/sched/rtl ../Cargo.lock ../flake.lock];
  };
  parts = lib.filter (part: withLabs || !(part.lab or false)) (lib.attrValues (lib.importTOML ../ci/prerequisites.toml));
  tools = map (name: lib.getAttrFromPath (lib.splitString "." name) (import ./tools.nix pkgs)) (lib.concatMap (part: part.nix or []) parts);

  subcommand = name: words: description: runtimeInputs:
    writeShellApplication {
      name = "offpath-${name}";
      inherit runtimeInputs;
      text = ''exec ${lib.getExe command} ${words} "$@"'';
      meta = {inherit description;};
    };
  apps = {
    # Grafana is large, so only this app brings it.
    dashboard = subcommand "dashboard" "dashboard" "Prometheus and Grafana, provisioned" [pkgs.grafana pkgs.prometheus];
    deploy = subcommand "deploy" "deploy" "Provision the machines of an inventory" [];
    experiments = subcommand "experiments" "run" "Regenerate the papers' figures" [];
    flash = subcommand "flash" "bfb flash" "Boot a BlueField from a BFB" [];
  };

  command = writeShellApplication {
    name = "offpath";
    runtimeInputs = [python] ++ tools;
    runtimeEnv =
      {
        OFFPATH_BIN_DIR = "${stack}/bin";
        OFFPATH_ROOT = "${data}";
        OFFPATH_STORE = builtins.storeDir;
      }
      // lib.optionalAttrs withLabs {
        CNI_PATH = "${pkgs.cni-plugins}/bin";
        OFFPATH_DPU_BIN_DIR = "${guests.dpuDaemons}/bin";
        OFFPATH_GUESTS = "${guests}";
      }
      // lib.optionalAttrs (revision != null) {OFFPATH_REVISION = revision;};
    text = ''
      # The machine's own ssh comes first, as its configuration may be in a dialect.
      export PATH=$PATH:${lib.makeBinPath [openssh]}
      exec python3 -P -m offpath "$@"
    '';
    passthru = {inherit apps data tools;};
    meta = {inherit (testbed.meta) description license platforms;};
  };
in
  command
