{
  description = "My Offpath lab";

  # Say where your checkout is. Nix does not look in your own registry when it locks a flake.
  inputs.offpath.url = "git+file:///path/to/offpath";

  outputs = {offpath, ...}:
    offpath.lib.mkLab {
      inventory = ./inventory.toml;

      # NixOS modules for every system.
      modules = [{time.timeZone = "UTC";}];

      # And for a role, a DPU model or one machine. Nix sees only the files that git tracks.
      modulesFor = {
        # For Comch and DMA:
        # worker = [{services.offpath.doca.sdk = ./doca-x86_64;}];
        # bluefield2 = [{services.offpath.doca.sdk = ./doca-aarch64;}];
      };
    }
    // {
      # `nix run .#deploy -- inventory.toml`, and so on.
      inherit (offpath) apps;
    };
}
