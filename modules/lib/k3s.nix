# The tables of pkgs/k3s/settings.toml, with `values` in place of their @NAME@s.
{lib}: rec {
  table = name: values: let
    fill = lib.replaceStrings (map (it: "@${it}@") (lib.attrNames values)) (map (it: "${it}") (lib.attrValues values));
  in
    lib.mapAttrs (_: it: map fill (lib.toList it)) (lib.importTOML ../../pkgs/k3s/settings.toml).${name};

  # As k3s's command line takes them.
  flags = name: values: lib.concatLists (lib.mapAttrsToList (key: map (it: "--${key}=${it}")) (table name values));
}
