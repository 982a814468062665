# Runs from RAM, out of a kernel and an initramfs that holds the whole system. `system.build.netboot`
# is a folder with both, their arguments, and a script for iPXE.
{
  config,
  modulesPath,
  pkgs,
  ...
}: let
  inherit (config.system) build;
  inherit (config.system.boot.loader) kernelFile;
in {
  imports = [
    "${modulesPath}/installer/netboot/netboot.nix"
    "${modulesPath}/profiles/image-based-appliance.nix"
  ];

  # An appliance has no Nix.
  systemd.services.register-nix-paths.enable = false;

  system.build.netboot = pkgs.linkFarm "${config.networking.hostName}-netboot" {
    ${kernelFile} = "${build.kernel}/${kernelFile}";
    initrd = "${build.netbootRamdisk}/initrd";
    cmdline = pkgs.writeText "cmdline" "init=${build.toplevel}/init ${toString config.boot.kernelParams}";
    "netboot.ipxe" = "${build.netbootIpxeScript}/netboot.ipxe";
  };
}
