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
  # Grafana is large, so only this app brings it.
  dashboard = app "Prometheus and Grafana, provisioned" (pkgs.writeShellApplication {
    name = "offpath-dashboard";
    runtimeInputs = [pkgs.grafana pkgs.prometheus];
    text = ''exec ${getExe offpath} dashboard "$@"'';
  });
  experiments = app "Regenerate the papers' figures" (
    pkgs.writeShellScriptBin "offpath-experiments" ''exec ${getExe offpath} run "$@"''
  );
}
