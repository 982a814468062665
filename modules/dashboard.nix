# Prometheus and Grafana for a control node, from the same files as `offpath dashboard`.
{
  config,
  lib,
  offpathPackages,
  pkgs,
  ...
}: let
  inherit (lib) mkOption types;
  inherit (config.services) grafana prometheus;
  cfg = config.services.offpath.dashboard;

  prometheusUrl = "http://127.0.0.1:${toString prometheus.port}";
  secretKey = "${grafana.dataDir}/secret-key";
  discovery = "/run/offpath-dashboard";
  dashboards = pkgs.runCommand "offpath-dashboards" {} ''
    HOME=$TMPDIR ${lib.getExe cfg.package} dashboard --export $out \
      ${lib.concatMapStringsSep " " (file: lib.escapeShellArg "--experiment=${file}") cfg.experiments}
  '';

  inbox = "127.0.0.1:9091";
  # As `scrape_job` in the inbox's source has it.
  inboxJob = {
    job_name = "offpath-inbox";
    scrape_interval = "1s";
    metrics_path = "/samples";
    honor_labels = true;
    static_configs = [{targets = [inbox];}];
    metric_relabel_configs =
      lib.mapAttrsToList (name: regex: {
        inherit regex;
        source_labels = [name];
        target_label = name;
        replacement = "";
      }) {
        job = "offpath-inbox";
        instance = inbox;
      };
  };

  apps = {
    file_sd_configs = map (user: {files = ["${discovery}/${user}/targets/*.json"];}) cfg.users;
    static_configs =
      lib.mapAttrsToList (app: targets: {
        inherit targets;
        labels = {inherit app;};
      })
      cfg.apps;
  };
in {
  options.services.offpath.dashboard = {
    enable = lib.mkEnableOption "Prometheus and Grafana with Offpath's dashboards";

    package = mkOption {
      type = types.package;
      default = offpathPackages.offpath.override {withLabs = false;};
      defaultText = lib.literalExpression "offpath.packages.\${system}.offpath";
      description = "The `offpath` command, whose experiments get panels.";
    };

    address = mkOption {
      type = types.str;
      default = "127.0.0.1";
      description = ''
        Where Grafana listens. Whoever can reach it can read all of Prometheus without logging in.
      '';
    };

    port = mkOption {
      type = types.port;
      default = 3000;
      description = "Grafana's port. The firewall is not opened for it.";
    };

    users = mkOption {
      type = types.listOf (types.strMatching "[A-Za-z0-9_][A-Za-z0-9._-]*");
      default = [];
      example = ["alice"];
      description = ''
        Those whose runs are shown, besides root's, and whose apps on this machine are scraped.
      '';
    };

    apps = mkOption {
      type = types.attrsOf (types.listOf types.str);
      default = {};
      example = {boutique = ["worker1:9464" "worker2:9464"];};
      description = "More apps to scrape, each with the addresses at which its parts serve metrics.";
    };

    experiments = mkOption {
      type = types.listOf types.path;
      default = [];
      example = lib.literalExpression "[ ./echo.py ]";
      description = "Your own experiment files, to get panels like the papers'.";
    };
  };

  config = lib.mkIf cfg.enable {
    assertions = [
      {
        assertion = lib.versionOlder grafana.package.version "13.2" || grafana.declarativePlugins != null;
        message = "Grafana ${grafana.package.version} has no data source for Prometheus built in; add that plugin to services.grafana.declarativePlugins.";
      }
    ];

    services.prometheus = {
      enable = true;
      # It answers whoever can reach it.
      listenAddress = lib.mkDefault "127.0.0.1";
      extraFlags = ["--web.cors.origin=offpath.invalid"];
      scrapeConfigs = map (job: job // apps) (lib.importTOML ../dashboards/prometheus.toml).scrape_configs ++ [inboxJob];
    };

    services.grafana = {
      enable = true;
      settings = lib.mkMerge [
        (lib.mapAttrsRecursive (_: lib.mkDefault) (lib.importTOML ../dashboards/grafana.toml))
        {
          server = {
            http_addr = cfg.address;
            http_port = cfg.port;
          };
          security.secret_key = lib.mkDefault "$__file{${secretKey}}";
          dashboards.default_home_dashboard_path = lib.mkDefault "${dashboards}/overview.json";
        }
      ];
      provision = {
        enable = true;
        datasources.path = ../dashboards/provisioning/datasources;
        dashboards.path = ../dashboards/provisioning/dashboards;
      };
    };

    systemd = {
      services.offpath-inbox = {
        description = "Takes runs' samples for Offpath's dashboards";
        wantedBy = ["multi-user.target"];
        serviceConfig = {
          ExecStart = "${lib.getExe pkgs.python3} -I ${../testbed/offpath/base/inbox.py} ${toString cfg.users}";
          # Prometheus's, which may therefore fetch the samples.
          User = "prometheus";
          ProtectSystem = "strict";
          Restart = "on-failure";
        };
      };

      services.grafana = {
        environment = {
          OFFPATH_DASHBOARDS = "${dashboards}";
          OFFPATH_PROMETHEUS = prometheusUrl;
        };
        # Made here, so that it is not in the store.
        preStart = ''
          [ -s ${secretKey} ] || (umask 077 && head -c 32 /dev/urandom | base64 >${secretKey})
        '';
      };

      # Prometheus could not enter the private folders where apps otherwise announce themselves.
      tmpfiles.rules =
        lib.concatMap (user: [
          "d ${discovery}/${user} 2750 ${user} prometheus"
          "d ${discovery}/${user}/targets 2750 ${user} prometheus"
        ])
        cfg.users;
    };

    environment = {
      etc."offpath/prometheus".text = "http://${inbox}/samples";
      extraInit = ''
        if [ -d "${discovery}/''${USER:-}/targets" ]; then
          export OFFPATH_DASHBOARD_DIR="${discovery}/$USER"
        fi
      '';
    };
  };
}
