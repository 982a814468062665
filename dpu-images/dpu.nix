# What every DPU has, real or virtual.
{lib, ...}: {
  imports = [../hosts/base.nix ../hosts/ram.nix ./cross.nix ./kernel.nix];

  nixpkgs.hostPlatform = lib.mkDefault "aarch64-linux";
  # A BlueField has ACPI, and QEMU brings its own tree.
  hardware.deviceTree.enable = false;
  fonts.fontconfig.enable = false;
}
