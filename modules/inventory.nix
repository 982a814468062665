# Which machine of which cluster this system is. The other modules take their defaults from that.
{
  config,
  lib,
  ...
}: let
  inherit (lib) mkOption types;
  cfg = config.services.offpath;
  dpuModels = ["bluefield2" "bluefield3" "virtual"];

  inventory = lib.mapNullable (import ./lib/inventory.nix) cfg.inventory;
  machines = lib.optionalAttrs (inventory != null) (import ./lib/machines.nix inventory);
  isServed = name: machine:
    if cfg.machine == null
    then lib.elem cfg.role machine.roles
    else name == cfg.machine;
in {
  options.services.offpath = {
    inventory = mkOption {
      type = types.nullOr types.path;
      default = null;
      example = lib.literalExpression "./inventory.toml";
      description = "The cluster's inventory. With none, `offpath deploy` delivers it.";
    };

    machine = mkOption {
      type = types.nullOr types.str;
      default = null;
      apply = lib.mapNullable lib.toLower;
      example = "worker1-dpu";
      description = ''
        This machine's name in the inventory. With none, the system serves every machine of its
        {option}`services.offpath.role`, and `offpath deploy` delivers the name.
      '';
    };

    role = mkOption {
      type = types.enum (["worker" "ingress" "client" "control"] ++ dpuModels);
      default = lib.head (machines.${toString cfg.machine}.roles or ["worker"]);
      defaultText = lib.literalMD "the machine's first role, or else `worker`";
      description = "The role of the nodes, or the model of the DPUs, that this system is for.";
    };

    facts = mkOption {
      type = types.lazyAttrsOf types.raw;
      internal = true;
      readOnly = true;
      description = "What the inventory says about this system.";
      default = {
        inherit inventory machines;
        # The machines that this system may turn out to be.
        served = lib.filterAttrs isServed machines;
        control = lib.findFirst (it: lib.elem "control" it.roles) null (lib.attrValues machines);
        # Those that share a network with k3s's other nodes.
        k3sDpus = lib.attrNames (lib.filterAttrs (name: it: lib.hasSuffix "-dpu" name && it.k3sAddress != null) machines);
        canJoinK3s = lib.all (it: it.k3sAddress != null) (lib.attrValues (lib.filterAttrs isServed machines));
        isDpu = lib.elem cfg.role dpuModels;
      };
    };
  };

  config = lib.mkIf cfg.enable {
    assertions = [
      {
        assertion = cfg.machine == null || inventory == null || machines ? ${cfg.machine};
        message = ''
          services.offpath.machine is "${toString cfg.machine}", but the inventory has only ${lib.concatStringsSep ", " (lib.attrNames machines)}.
        '';
      }
    ];

    # `offpath deploy` takes a link into the store to mean that the machine's settings are built in.
    environment.etc = {
      "offpath/flavour".text = "nixos\n";
      "offpath/machine" = lib.mkIf (cfg.machine != null) {text = "${cfg.machine}\n";};
      "offpath/inventory.toml" = lib.mkIf (cfg.machine != null && inventory != null) {source = cfg.inventory;};
    };

    # A role's image must not put its own copy back over one that `offpath deploy` delivered later.
    systemd.tmpfiles.settings.offpath-inventory = lib.mkIf (cfg.machine == null && inventory != null) {
      "/etc/offpath/inventory.toml".C = {
        argument = "${cfg.inventory}";
        mode = "0644";
      };
    };

    networking.hostName = lib.mkIf (cfg.machine != null) (lib.mkDefault cfg.machine);
  };
}
