# Sizes as a manifest writes them: 4096, "2 GiB" or "1.5gb".
let
  inherit (builtins) elemAt floor foldl' fromJSON isInt isString match stringLength;
  inherit (import ./text.nix) fold;

  power = base: exponent: foldl' (product: _: product * base) 1 (builtins.genList (_: null) exponent);
  exponents = {
    k = 1;
    m = 2;
    g = 3;
    t = 4;
    p = 5;
  };

  parseText = text: let
    parts = match "0*([0-9]{1,16})([.]([0-9]{0,16}))?[[:space:]]*(([kmgtp])(i?))?b?" (fold text);
    part = elemAt parts;
    base =
      if part 5 == "i"
      then 1024
      else 1000;
    unit =
      if part 3 == null
      then 1
      else power base exponents.${part 4};
    # The match may leave leading zeros, which JSON refuses.
    whole = fromJSON (builtins.head (match "0*([1-9][0-9]*|0)" (part 0)));
  in
    # Nix's integers end at 8 EiB.
    if parts == null || 1.0 * whole * unit > 1.0e18
    then null
    else if part 1 == null
    then whole * unit
    else floor (fromJSON "${toString whole}.${part 2}0" * unit);
in {
  # The bytes, or null if it is no size.
  parse = value:
    if isInt value && value >= 0
    then value
    else if isString value && stringLength value < 64
    then parseText value
    else null;

  show = let
    inUnits = units: tenths:
      if tenths >= 10240 && builtins.tail units != []
      then inUnits (builtins.tail units) ((tenths + 512) / 1024)
      else "${builtins.replaceStrings [".0"] [""] "${toString (tenths / 10)}.${toString (tenths - tenths / 10 * 10)}"} ${builtins.head units}";
  in
    bytes:
      if bytes < 1024
      then "${toString bytes} B"
      else inUnits ["KiB" "MiB" "GiB" "TiB"] (floor (bytes / 102.4 + 0.5));
}
