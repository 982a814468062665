# `lib.mkLab`: the images and NixOS systems of an inventory. docs/nix.md explains the arguments.
{
  self,
  nixpkgs,
}: {
  inventory,
  modules ? [],
  modulesFor ? {},
  system ? "x86_64-linux",
}: let
  inherit (nixpkgs) lib;
  machines = import ../modules/lib/machines.nix (self.lib.readInventory inventory);
  nodeRoles = ["worker" "ingress" "client" "control"];
  dpuModels = ["bluefield2" "bluefield3" "virtual"];

  # A machine's name, if it has one built in, and all its roles choose the user's modules.
  mkSystem = buildSystem: medium: roles: identity:
    lib.nixosSystem {
      modules =
        map (role: self.nixosModules.${role}) roles
        ++ (
          if lib.elem (lib.head roles) dpuModels
          then [{nixpkgs.buildPlatform = buildSystem;}]
          else [medium ./hardware.nix {nixpkgs.hostPlatform = lib.mkDefault buildSystem;}]
        )
        ++ [{services.offpath = identity // {inherit inventory;};}]
        ++ modules
        ++ lib.concatMap (key: modulesFor.${key} or []) (lib.unique (roles ++ lib.attrValues identity));
    };

  # A role's image can do its machines' other work too, but only one image may be the server.
  rolesWith = role: let
    theirs = lib.concatLists (lib.filter (lib.elem role) (lib.catAttrs "roles" (lib.attrValues machines)));
  in
    lib.unique ([role] ++ lib.remove "control" theirs);

  imagesOn = buildSystem: let
    build = medium: role: (mkSystem buildSystem medium (rolesWith role) {inherit role;}).config.system.build;
    ofNode = role: {
      "image-${role}" = (build ./disk.nix role).image;
      "image-${role}-netboot" = (build ./ram.nix role).netboot;
    };
    ofBlueField = model: let
      built = build null model;
    in {
      "bfb-${model}" = built.bfb;
      "bfb-${model}-emmc" = built.bfbInstaller;
    };
  in
    lib.mergeAttrsList (map ofNode nodeRoles ++ map ofBlueField ["bluefield2" "bluefield3"])
    // {image-virtual-dpu = (build null "virtual").netboot;};

  strays = lib.filter (key: !lib.elem key (nodeRoles ++ dpuModels) && !machines ? ${key}) (lib.attrNames modulesFor);
in
  assert lib.assertMsg (strays == []) "modulesFor.${lib.head strays} names no role, DPU model or machine of the inventory"; {
    packages = lib.genAttrs ["x86_64-linux" "aarch64-linux"] imagesOn;
    nixosConfigurations = lib.mapAttrs (machine: it: mkSystem system ./disk.nix it.roles {inherit machine;}) machines;
  }
