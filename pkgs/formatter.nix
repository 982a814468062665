# `nix fmt` may name no file, and Alejandra would then read standard input.
{
  lib,
  writeShellScriptBin,
  alejandra,
}:
writeShellScriptBin "offpath-format" ''exec ${lib.getExe alejandra} --exclude ./target "''${@:-.}"''
