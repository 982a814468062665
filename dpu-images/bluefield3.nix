{
  imports = [./bluefield.nix];

  services.offpath = {
    role = "bluefield3";
    bfb.device = "bf3";
  };
}
