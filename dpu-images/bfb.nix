# Packs the system into `system.build.bfb`, which runs from RAM and leaves the card as it was, and
# into `system.build.bfbInstaller`, which erases a disk of the card and installs the system there.
{
  config,
  lib,
  pkgs,
  ...
}: let
  inherit (lib) mkOption types;
  cfg = config.services.offpath.bfb;
  inherit (config.system.build) netboot;

  # Allowed here alone, which leaves the system's own policy to the user.
  withFirmware = import pkgs.path {
    localSystem = pkgs.stdenv.buildPlatform.system;
    crossSystem = pkgs.stdenv.hostPlatform.system;
    config.allowUnfreePredicate = package: lib.getName package == "mlxbf-bootimages";
    overlays = [];
  };

  pack = suffix: flags:
    pkgs.runCommand "${config.networking.hostName}${suffix}.bfb" {
      nativeBuildInputs = [pkgs.buildPackages.python3];
      # The file holds all that it names.
      __structuredAttrs = true;
      unsafeDiscardReferences.out = true;
    } ''
      export PYTHONPATH=${../testbed}
      consoles=$(python3 -c 'from offpath.provision.bfb.devices import find; print(find("${cfg.device}").cmdline)')
      python3 -m offpath.bfb pack --device ${cfg.device} --base ${lib.escapeShellArg "${cfg.base}"} \
        --kernel ${netboot}/${config.system.boot.loader.kernelFile} --initrd ${netboot}/initrd \
        --cmdline "$consoles $(<${netboot}/cmdline)" ${lib.escapeShellArgs flags} -o packed.bfb
      mv packed.bfb $out
    '';
in {
  options.services.offpath.bfb = {
    device = mkOption {
      type = types.enum ["bf2" "bf3"];
      description = "The card that the BFB is for.";
    };

    base = mkOption {
      type = types.path;
      default = "${withFirmware.mlxbf-bootimages}/lib/firmware/mellanox/boot/default.bfb";
      defaultText = lib.literalMD "`default.bfb` of nixpkgs's `mlxbf-bootimages`, which is unfree";
      example = lib.literalExpression "./default.bfb";
      description = "NVIDIA's signed boot firmware, to which the kernel and the initramfs are added.";
    };

    installDisk = mkOption {
      type = types.strMatching "/dev/[A-Za-z0-9/_-]+";
      default = "/dev/mmcblk0";
      example = "/dev/nvme0n1";
      description = "The disk that the installing BFB erases.";
    };
  };

  config.system.build = {
    bfb = pack "" [];
    bfbInstaller = pack "-emmc" ["--install" "--disk" cfg.installDisk];
  };
}
