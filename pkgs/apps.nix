{
  pkgs,
  offpath,
}: let
  inherit (pkgs.lib) getExe;
  app = description: package: {
    type = "app";
    program = getExe package;
    meta = {inherit description;};
  };
in {
  default = app "The offpath command" offpath;
  experiments = app "Regenerate the papers' figures" (
    pkgs.writeShellScriptBin "offpath-experiments" ''exec ${getExe offpath} run "$@"''
  );
}
