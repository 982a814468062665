{
  config,
  lib,
  ...
}: let
  inherit (lib) mkOption types;
  inherit (import ./lib/hugepages.nix) fault page;
  inherit (import ./lib/size.nix) parse;
  cfg = config.services.offpath;

  size =
    types.addCheck (types.either types.int types.str) (it: parse it != null)
    // {description = "size, such as 4096 or \"2 GiB\"";};
  # One image may serve several machines, and must boot on the smallest.
  least = key: let
    known = lib.remove null (lib.catAttrs key (lib.attrValues cfg.facts.served));
  in
    if known == []
    then null
    else lib.foldl' lib.min (lib.head known) known;

  problem = fault {
    inherit (cfg.facts) isDpu;
    size = parse cfg.hugepages;
    memory = lib.mapNullable parse cfg.memory;
  };
  pages = parse cfg.hugepages / page;
in {
  options.services.offpath = {
    memory = mkOption {
      type = types.nullOr size;
      default = least "memory";
      defaultText = lib.literalMD "the inventory's; for a role, its smallest machine's";
      example = "16 GiB";
      description = "The machine's memory, which serves only to check its hugepages.";
    };

    hugepages = mkOption {
      type = size;
      default = lib.defaultTo 0 (least "hugepages");
      defaultText = lib.literalMD "the inventory's; for a role, the least of its machines'";
      example = "2 GiB";
      description = ''
        How much memory to reserve at boot as 2 MiB pages, for pools and DPDK: at most half of a DPU's,
        and nine tenths of a node's.
      '';
    };
  };

  config = lib.mkIf cfg.enable {
    assertions = [
      {
        assertion = problem == null;
        message = "services.offpath.hugepages: ${toString problem}.";
      }
    ];

    boot.kernelParams = lib.mkIf (pages > 0) ["default_hugepagesz=2M" "hugepagesz=2M" "hugepages=${toString pages}"];
  };
}
