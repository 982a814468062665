# Readers of TOML values. Each takes the keys that lead to a value, and the value or null if it is
# absent. It returns the value as `offpath check` prints it, or calls `refuse keys cause`.
refuse: let
  inherit (builtins) attrNames concatStringsSep elem filter isAttrs isString length mapAttrs match;
  inherit (import ./text.nix) fold lower trim;

  such = holds: cause: keys: value:
    if value == null
    then refuse keys "is missing"
    else if holds value
    then value
    else refuse keys cause;

  # std::regex recurses for each character.
  isShortText = value: isString value && builtins.stringLength value <= 16384;

  foldKeys = keys: value: let
    spellings = builtins.groupBy lower (attrNames (such isAttrs "must be a table" keys value));
  in
    mapAttrs (key: written:
      if length written == 1
      then value.${builtins.head written}
      else refuse (keys ++ [key]) "is given twice; case does not matter")
    spellings;
in rec {
  optional = read: keys: value:
    if value == null
    then null
    else read keys value;

  default = fallback: read: keys: value:
    read keys (
      if value == null
      then fallback
      else value
    );

  # Passes what `read` returns through `change`.
  andThen = read: change: keys: value: change keys (read keys value);

  text = such isShortText "must be text in quotes";
  trimmed = andThen text (_: trim);
  folded = andThen text (_: fold);
  matching = read: pattern: cause: andThen read (such (it: match pattern it != null) cause);

  # `meanings` maps each accepted word to the one that stands for it.
  keyword = meanings:
    andThen folded (keys: word:
      meanings.${word} or (refuse keys "must be one of ${concatStringsSep ", " (attrNames meanings)}"));

  within = least: most:
    such (it: builtins.isInt it && least <= it && it <= most)
    "must be a whole number from ${toString least} to ${toString most}";

  size = keys: value: let
    bytes = (import ./size.nix).parse value;
  in
    if bytes == null
    then refuse keys "must be a size such as \"2 GiB\""
    else bytes;

  list = read:
    andThen (such builtins.isList "must be a list in square brackets") (keys: items:
      builtins.genList (index: read (keys ++ [(toString index)]) (builtins.elemAt items index)) (length items));

  table = readers: keys: value: let
    given = foldKeys keys value;
    unknown = filter (key: !elem key (attrNames readers)) (attrNames given);
  in
    if unknown == []
    then mapAttrs (key: read: read (keys ++ [key]) (given.${key} or null)) readers
    else refuse (keys ++ [(builtins.head unknown)]) "is an unknown key; expected one of ${concatStringsSep ", " (attrNames readers)}";

  # A table whose keys are names that the user chose.
  named = readName: read: keys: value:
    mapAttrs (name: builtins.seq (readName (keys ++ [name]) name) (read (keys ++ [name]))) (foldKeys keys value);
}
