# Reads an inventory file into what `offpath check` prints, except that paths stay as written.
file: let
  inherit (builtins) addErrorContext concatStringsSep head mapAttrs;

  refuse = keys: cause: throw "${toString file}: ${concatStringsSep "." keys}: ${cause}";

  text = addErrorContext "while reading the inventory, which Nix can do only if it is UTF-8" (builtins.readFile file);
  written =
    if builtins.stringLength text > 1024 * 1024
    then throw "${toString file}: an inventory may be at most 1 MiB"
    else addErrorContext "while reading the inventory ${toString file}" (fromTOML ((import ./text.nix).clean text));
  given =
    if written ? functions
    then throw "${toString file}: is an app's manifest, not an inventory"
    else import ./inventory-schema.nix refuse [] written;

  fill = defaults: values:
    values
    // mapAttrs (key: fallback:
      if values.${key} == null
      then fallback
      else values.${key})
    defaults;
  fillMachine = fill {ssh_user = given.ssh.user;};
  fillDpu = dpu:
    if dpu == null
    then null
    else if dpu.model == "virtual"
    then fillMachine dpu
    else
      fillMachine (fill {
        memory = (import ./size.nix).parse "16 GiB";
        rshim = "/dev/rshim0";
      } (dpu // {link = fill {interface = "tmfifo_net0";} dpu.link;}));

  inventory = given // {nodes = mapAttrs (_: node: fillMachine node // {dpu = fillDpu node.dpu;}) given.nodes;};
  broken = import ./inventory-rules.nix inventory;
in
  # Laziness would let a mistake pass until some machine's system happened to use it.
  builtins.deepSeq inventory (
    if broken == []
    then inventory
    else refuse (head broken).keys (head broken).cause
  )
