# Boots through UEFI from a disk image, `system.build.image`, and grows to fill its disk. Such a
# machine takes later changes from `nixos-rebuild --target-host`.
{
  config,
  lib,
  modulesPath,
  pkgs,
  ...
}: let
  inherit (pkgs.stdenv.hostPlatform) efiArch;
  inherit (config.system.boot.loader) ukiFile;
  inherit (config.system.build) toplevel uki;

  loader = "${config.systemd.package}/lib/systemd/boot/efi/systemd-boot${efiArch}.efi";
  registration = "/nix-path-registration";
in {
  imports = ["${modulesPath}/image/repart.nix"];

  image.repart = {
    name = config.networking.hostName;
    partitions = {
      "10-esp" = {
        contents = {
          "/EFI/BOOT/BOOT${lib.toUpper efiArch}.EFI".source = loader;
          "/EFI/systemd/systemd-boot${efiArch}.efi".source = loader;
          "/EFI/Linux/${ukiFile}".source = "${uki}/${ukiFile}";
        };
        repartConfig = {
          Type = "esp";
          Format = "vfat";
          Label = "offpath-esp";
          SizeMinBytes = "1G";
        };
      };
      "20-root" = {
        storePaths = [toplevel];
        contents.${registration}.source = "${pkgs.closureInfo {rootPaths = [toplevel];}}/registration";
        repartConfig = {
          Type = "root";
          Format = "ext4";
          Label = "offpath-root";
          Minimize = "guess";
        };
      };
    };
  };

  fileSystems = {
    "/" = {
      device = "/dev/disk/by-partlabel/offpath-root";
      fsType = "ext4";
      autoResize = true;
    };
    "/boot" = {
      device = "/dev/disk/by-partlabel/offpath-esp";
      fsType = "vfat";
      options = ["umask=0077"];
    };
  };

  boot = {
    growPartition = true;
    loader.systemd-boot = {
      enable = true;
      configurationLimit = lib.mkDefault 5;
    };
  };

  systemd.services.register-nix-paths = lib.mkIf config.nix.enable {
    description = "Tell Nix what the image's store holds";
    wantedBy = ["multi-user.target"];
    before = ["nix-daemon.service" "sshd.service"];
    unitConfig.ConditionPathExists = registration;
    serviceConfig.Type = "oneshot";
    path = [config.nix.package];
    script = ''
      nix-store --load-db <${registration}
      nix-env --profile /nix/var/nix/profiles/system --set /run/current-system
      touch /etc/NIXOS
      rm ${registration}
    '';
  };
}
