# The `offpath` command, with all that it starts.
{
  lib,
  writeShellApplication,
  python3,
  openssh,
  pkgs,
  stack,
  testbed,
  revision,
}: let
  # Python functions run in this environment too, so they can import the library.
  python = python3.withPackages (_: [testbed]);
  data = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.unions [../ci/prerequisites.toml ../dashboards ../examples ../hosts/ansible ../kubernetes ../stack/base/sched/rtl ../Cargo.lock ../flake.lock];
  };
  parts = lib.attrValues (lib.importTOML ../ci/prerequisites.toml);
  tools = map (name: lib.getAttrFromPath (lib.splitString "." name) pkgs) (lib.concatMap (part: part.nix or []) parts);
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
