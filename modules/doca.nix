{
  config,
  lib,
  pkgs,
  ...
}: let
  inherit (lib) mkOption types;
  cfg = config.services.offpath;
in {
  options.services.offpath.doca = {
    sdk = mkOption {
      type = types.nullOr types.path;
      default = null;
      example = lib.literalExpression "./doca-aarch64";
      description = ''
        Your own copy of {file}`/opt/mellanox/doca`, version 3.0 or later, for this system's
        architecture. It adds the Comch channels and DMA; an engine on the DPU needs neither. The copy
        enters the Nix store, and its libraries enter the image.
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
  };
}
