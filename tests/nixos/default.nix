# The flake's checks. All but `assertions` and `lint` boot machines, and need KVM.
{
  self,
  nixpkgs,
  pkgs,
}: {
  assertions = import ./assertions.nix {inherit self nixpkgs pkgs;};
  cluster = pkgs.testers.runNixOSTest (import ./cluster.nix self);
  dashboard = pkgs.testers.runNixOSTest (import ./dashboard.nix self);

  lint = pkgs.runCommand "offpath-lint" {nativeBuildInputs = with pkgs; [alejandra deadnix statix];} ''
    cd ${self}
    alejandra --check .
    deadnix --fail .
    statix check .
    touch $out
  '';
}
