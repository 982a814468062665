{
  description = "A reproducible testbed for DPU-offloaded serverless computing";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs = {
    self,
    nixpkgs,
  }: let
    forEachSystem = nixpkgs.lib.genAttrs ["x86_64-linux" "aarch64-linux"];
  in {
    packages = forEachSystem (system:
      import ./pkgs {
        pkgs = nixpkgs.legacyPackages.${system};
        revision = self.rev or self.dirtyRev or null;
      });

    apps = forEachSystem (system:
      import ./pkgs/apps.nix {
        pkgs = nixpkgs.legacyPackages.${system};
        inherit (self.packages.${system}) offpath;
      });

    nixosModules.dashboard = nixpkgs.lib.modules.importApply ./modules/dashboard.nix self;
  };
}
