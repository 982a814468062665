{
  description = "A reproducible testbed for DPU-offloaded serverless computing";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs = {
    self,
    nixpkgs,
  }: let
    forEachSystem = output:
      nixpkgs.lib.genAttrs ["x86_64-linux" "aarch64-linux"] (system: output nixpkgs.legacyPackages.${system});
    own = output: pkgs: output.${pkgs.stdenv.hostPlatform.system};

    example = self.lib.mkLab {inventory = ./hosts/inventories/nadino.toml;};
  in {
    lib = {
      mkLab = import ./hosts/lab.nix {inherit self nixpkgs;};
      readInventory = import ./modules/lib/inventory.nix;
      optionsReference = import ./modules/lib/reference.nix {
        inherit (nixpkgs) lib;
        inherit (example.nixosConfigurations.worker1-dpu) options;
      };
    };

    packages = forEachSystem (pkgs: import ./pkgs {inherit pkgs self;} // own example.packages pkgs);
    overlays.default = import ./pkgs/overlay.nix self;
    apps = forEachSystem (pkgs: import ./pkgs/apps.nix pkgs (own self.packages pkgs));
    devShells = forEachSystem (pkgs: {default = import ./pkgs/shell.nix pkgs (own self.packages pkgs);});
    formatter = forEachSystem (pkgs: pkgs.callPackage ./pkgs/formatter.nix {});
    checks = forEachSystem (pkgs: import ./tests/nixos {inherit self nixpkgs pkgs;});

    nixosModules = let
      withPackages = module: {imports = [(nixpkgs.lib.modules.importApply ./modules/packages.nix self) module];};
    in
      builtins.mapAttrs (_: withPackages) {
        default = ./modules;
        dashboard = ./modules/dashboard.nix;
        worker = ./hosts/worker.nix;
        ingress = ./hosts/ingress.nix;
        client = ./hosts/client.nix;
        control = ./hosts/control.nix;
        bluefield2 = ./dpu-images/bluefield2.nix;
        bluefield3 = ./dpu-images/bluefield3.nix;
        virtual = ./dpu-images/virtual.nix;
      };

    templates = rec {
      default = lab;
      lab = {
        path = ./templates/lab;
        description = "Images for your own machines and BlueFields";
        welcomeText = "Put the path of your Offpath in `flake.nix`. Describe your machines in `inventory.toml`, with your SSH public key.";
      };
    };
  };
}
