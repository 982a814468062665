# An x86 machine cross-compiles a DPU's system, with no emulator. DPDK and wrk run what they have just
# compiled, and k3s is huge, so those come as nixpkgs's binary cache has them for aarch64.
{
  lib,
  pkgs,
  ...
}: let
  isCross = platforms: platforms.buildPlatform.system != platforms.hostPlatform.system;
  native = import pkgs.path {
    inherit (pkgs.stdenv.hostPlatform) system;
    config = {};
    overlays = [];
  };
in {
  # Nothing else depends on these, so nothing else is built again. It also reaches the packages for
  # the machine that builds, which stay as they are.
  nixpkgs.overlays = [
    (_: previous:
      lib.genAttrs ["dpdk" "wrk"] (name:
        if isCross previous.stdenv
        then native.${name}
        else previous.${name}))
  ];

  # Not through the overlay: its container images are a download, which the cache may lack.
  services.k3s.package = lib.mkIf (isCross pkgs.stdenv) (lib.mkDefault native.k3s);
}
