# nixpkgs builds every driver that it is offered as a module, but leaves these switches off.
{lib, ...}: {
  boot.kernelPatches = [
    {
      name = "bluefield";
      patch = null;
      # The build fails if one of them does not end up as it is here.
      structuredExtraConfig = with lib.kernel; {
        MELLANOX_PLATFORM = yes;
        MLXBF_BOOTCTL = module;
        MLXBF_PMC = module;
        MLXBF_TMFIFO = module;

        # The host's port is behind the embedded switch, and the DPU's own is a subfunction.
        NET_SWITCHDEV = yes;
        MLX5_BRIDGE = yes;
        MLX5_ESWITCH = yes;
        MLX5_SF = yes;
      };
    }
  ];
}
