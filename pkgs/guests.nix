# The kernels and userlands of the vm target, laid out as ci/parts/guests.sh does. The guests see the
# store. Those for arm64 come from nixpkgs's binary cache, apart from BusyBox and our daemons.
{
  lib,
  pkgs,
  runCommand,
  stack,
}: let
  arm = import pkgs.path {
    system = "aarch64-linux";
    config = {};
    overlays = [];
  };
  cross = pkgs.pkgsCross.aarch64-multiplatform;
  python = pkgs.callPackage ./function-python.nix {daemons = stack;};
  everywhere = from: with from; [dash iproute2 libcap nftables rdma-core];

  guest = architecture: from: busybox: programs: series: let
    root = "$out/${architecture}/root";
    addKernel = it: let
      kernel = from.linuxKernel.kernels."linux_${lib.replaceStrings ["."] ["_"] it}";
      folder = "$out/${architecture}/kernel-${it}";
    in ''
      mkdir -p ${folder}/boot
      ln -s ${kernel}/*Image ${folder}/boot/vmlinuz-${kernel.modDirVersion}
      ln -s ${lib.getOutput "modules" kernel}/lib ${folder}
    '';
  in ''
    mkdir -p ${root}/{bin,etc/libibverbs.d,usr/{bin,lib,lib64,sbin,share}}
    ln -s ${busybox}/bin/busybox ${root}/bin
    ln -s dash ${root}/usr/bin/sh
    ${lib.concatMapStrings (it: "ln -sf ${lib.getBin it}/bin/* ${root}/usr/bin\n") programs}
    ${lib.concatMapStrings addKernel series}
  '';
in
  runCommand "offpath-guests" {
    passthru.dpuDaemons = cross.callPackage ./stack.nix {
      withBenchmarks = false;
      inherit (arm) dpdk;
    };
  } ''
    ${guest "amd64" pkgs pkgs.pkgsStatic.busybox (everywhere pkgs ++ [pkgs.runc pkgs.strace python]) ["6.12" "6.1"]}
    ${guest "arm64" arm (cross.busybox.override {enableStatic = true;}) (everywhere arm) ["6.12"]}
  ''
