{
  imports = [./bluefield.nix];

  services.offpath = {
    role = "bluefield2";
    bfb.device = "bf2";
  };
}
