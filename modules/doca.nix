{
  config,
  lib,
  pkgs,
  ...
}: let
  inherit (lib) mkOption types;
  cfg = config.services.offpath;

  # The gateway speaks `verbs`, so only workers and their BlueFields need it.
  isNeeded =
    cfg.facts.inventory.cluster.fabric
    or null
    == "doca"
    && cfg.facts.inventory.cluster.engines == "auto"
    && lib.any (it: lib.intersectLists it.roles ["worker" "bluefield2" "bluefield3"] != []) (lib.attrValues cfg.facts.served);
in {
  options.services.offpath.doca = {
    sdk = mkOption {
      type = types.nullOr types.path;
      default = null;
      example = lib.literalExpression "./doca-aarch64";
      description = ''
        Your own copy of {file}`/opt/mellanox/doca`, version 3.0 or later, for this system's
        architecture. The daemons are then built with the `doca` fabric and the Comch channels. The
        copy enters the Nix store, and its libraries enter the image.
      '';
    };

    libraries = mkOption {
      type = types.listOf types.package;
      default = [];
      example = lib.literalExpression "[ pkgs.json_c ]";
      description = "More libraries that your DOCA links to. The build names any that is missing.";
    };
  };

  config = lib.mkIf cfg.enable {
    services.offpath = lib.mkIf (cfg.doca.sdk != null) {
      buildArguments.docaSdk = pkgs.callPackage ../pkgs/doca.nix {inherit (cfg.doca) sdk libraries;};
      rdma.enable = true;
    };

    warnings = lib.optional (isNeeded && cfg.doca.sdk == null) ''
      The inventory's fabric is `doca`, which this ${cfg.role} system cannot run until services.offpath.doca.sdk is set.
    '';
  };
}
