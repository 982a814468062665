{
  config,
  lib,
  ...
}: let
  cfg = config.services.offpath;
in {
  options.services.offpath.fstack.prefix = lib.mkOption {
    type = lib.types.nullOr lib.types.path;
    default = null;
    example = lib.literalExpression "./f-stack";
    description = ''
      Your own installed F-Stack: a folder or package with {file}`lib/libfstack.a`, which was built
      against {option}`services.offpath.dpdk.package`. The gateway is then built with that socket layer.
      F-Stack 1.24 needs an older DPDK than nixpkgs's.
    '';
  };

  config = lib.mkIf (cfg.enable && cfg.fstack.prefix != null) {
    assertions = [
      {
        assertion = (import ./lib/size.nix).parse cfg.hugepages != 0;
        message = "F-Stack needs hugepages; set services.offpath.hugepages, or `hugepages` in the inventory.";
      }
    ];

    services.offpath = {
      dpdk.enable = true;
      dropIns = [../pkgs/systemd/fstack.conf];
      buildArguments = {
        fstackPrefix = cfg.fstack.prefix;
        dpdk = cfg.dpdk.package;
      };
    };
  };
}
