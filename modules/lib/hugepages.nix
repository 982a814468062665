# How many hugepages a machine can spare, for both the inventory and the NixOS option.
let
  inherit (import ./size.nix) show;
in rec {
  page = 2 * 1024 * 1024;

  # Why `size` cannot be reserved, or null. `memory` is null if unknown.
  fault = {
    size,
    memory,
    isDpu,
  }: let
    # A DPU's memory also holds its whole system.
    percent =
      if isDpu
      then 50
      else 90;
  in
    if size != 0 && size < page
    then "is a size such as \"2 GiB\", not a count; one page is ${show page}"
    else if memory != null && 100.0 * size > 1.0 * memory * percent
    then "${show size} leaves too little of the machine's ${show memory}; reserve at most ${toString percent}% of it"
    else null;
}
