# One image must boot on whatever server the lab has.
{
  lib,
  pkgs,
  ...
}: {
  hardware.enableAllHardware = lib.mkDefault true;
  # A BMC's serial console. The last one named gets the boot's messages.
  boot.kernelParams = lib.mkIf pkgs.stdenv.hostPlatform.isx86_64 ["console=tty0" "console=ttyS0,115200"];
}
