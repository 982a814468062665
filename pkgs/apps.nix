pkgs: {offpath, ...}:
builtins.mapAttrs (_: package: {
  type = "app";
  program = pkgs.lib.getExe package;
  meta = {inherit (package.meta) description;};
}) (offpath.apps // {default = offpath;})
