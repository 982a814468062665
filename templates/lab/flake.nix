{
  description = "My Offpath lab";

  # Say where your Offpath is, here or once with `nix registry add offpath git+file:///path/to/it`.
  inputs.offpath.url = "flake:offpath";

  outputs = {offpath, ...}:
    offpath.lib.mkLab {
      inventory = ./inventory.toml;

      # NixOS modules for every system.
      modules = [{time.timeZone = "UTC";}];

      # And for a role, a DPU model or one machine. Nix sees only the files that git tracks.
      modulesFor = {
        # worker = [{services.offpath.doca.sdk = ./doca-x86_64;}];
        # bluefield2 = [{services.offpath.doca.sdk = ./doca-aarch64;}];
      };
    }
    // {
      # `nix run .#deploy -- inventory.toml`, and so on.
      inherit (offpath) apps;
    };
}
