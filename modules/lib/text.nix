# Text as people really save it. Nothing in this folder needs nixpkgs, so CI can test it with Nix alone.
let
  inherit (builtins) genList head match replaceStrings stringLength substring;
  letters = text: genList (index: substring index 1 text) (stringLength text);
  byteOrderMark = builtins.fromJSON ''"\uFEFF"'';
in rec {
  lower = replaceStrings (letters "ABCDEFGHIJKLMNOPQRSTUVWXYZ") (letters "abcdefghijklmnopqrstuvwxyz");

  trim = text: let
    inner = match "[[:space:]]*([^[:space:]](.*[^[:space:]])?)[[:space:]]*" text;
  in
    if inner == null
    then ""
    else head inner;

  # For names and keywords, whose case does not matter.
  fold = text: lower (trim text);

  # Without a byte-order mark, and with Unix line ends.
  clean = text:
    if substring 0 3 text == byteOrderMark
    then clean (substring 3 (-1) text)
    else replaceStrings ["\r\n" "\r"] ["\n" "\n"] text;
}
