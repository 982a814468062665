{
  config,
  lib,
  offpathPackages,
  ...
}: let
  cfg = config.services.offpath;
  served = lib.attrValues cfg.facts.served;
  keys = cfg.facts.inventory.ssh.keys or [];
  ofServed = key: fallback:
    if served == []
    then [fallback]
    else lib.unique (map (it: lib.defaultTo fallback it.${key}) served);
  users = ofServed "ssh_user" (lib.defaultTo "root" (cfg.facts.inventory.ssh.user or null));
  others = lib.remove "root" users;
in {
  options.services.offpath.ssh.enable =
    lib.mkEnableOption "logins with the inventory's public keys, as its users and on its ports, and with no password";

  config = lib.mkIf cfg.ssh.enable {
    services.openssh = {
      enable = true;
      # The inventory's port may be one that is forwarded to 22.
      ports = lib.unique ([22] ++ ofServed "ssh_port" 22);
      settings = {
        PasswordAuthentication = false;
        KbdInteractiveAuthentication = false;
      };
    };

    systemd = {
      packages = [offpathPackages.units];
      services.offpath-host-key = {
        wantedBy = ["multi-user.target"];
        serviceConfig.ExecSearchPath = "${config.services.openssh.package}/bin";
      };
    };

    users.users = lib.genAttrs users (user: {
      isNormalUser = lib.mkIf (user != "root") true;
      openssh.authorizedKeys = {inherit keys;};
    });

    security.sudo.extraRules = lib.optional (others != []) {
      users = others;
      commands = [
        {
          command = "ALL";
          options = ["NOPASSWD" "SETENV"];
        }
      ];
    };

    warnings = let
      hasKey = user: with config.users.users.${user}.openssh; authorizedKeys.keys != [] || authorizedKeys.keyFiles != [];
    in
      lib.optional (!lib.any hasKey users) "Nobody can log in to this ${cfg.role} system; add a public key to `ssh.keys` in the inventory.";
  };
}
