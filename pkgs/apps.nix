pkgs: {offpath, ...}: let
  inherit (pkgs.lib) getExe;
  app = description: package: {
    type = "app";
    program = getExe package;
    meta = {inherit description;};
  };
  subcommand = name: words: runtimeInputs:
    pkgs.writeShellApplication {
      name = "offpath-${name}";
      inherit runtimeInputs;
      text = ''exec ${getExe offpath} ${words} "$@"'';
    };
in {
  default = app "The offpath command" offpath;
  # Grafana is large, so only this app brings it.
  dashboard = app "Prometheus and Grafana, provisioned" (subcommand "dashboard" "dashboard" [pkgs.grafana pkgs.prometheus]);
  deploy = app "Provision the machines of an inventory" (subcommand "deploy" "deploy" []);
  experiments = app "Regenerate the papers' figures" (subcommand "experiments" "run" []);
  flash = app "Boot a BlueField from a BFB" (subcommand "flash" "bfb flash" []);
}
