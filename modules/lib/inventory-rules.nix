# What an inventory's values must have to do with one another: a list of the rules that it breaks,
# each with the `keys` to blame and a `cause`.
{
  cluster,
  nodes,
  ...
}: let
  inherit (builtins) attrNames attrValues concatLists concatMap elem filter head length tail;
  inherit (import ./text.nix) lower;
  inherit (import ./address.nix) ipOf;

  require = holds: keys: cause:
    if holds
    then []
    else [{inherit keys cause;}];
  ifPresent = value: list:
    if value == null
    then []
    else list;
  withRole = role: filter (name: elem role nodes.${name}.roles) (attrNames nodes);

  # Blames each entry whose `value` an earlier one has.
  unique = cause: entries:
    concatMap (same: concatMap (it: require false it.keys (cause (head same))) (tail same))
    (attrValues (builtins.groupBy (it: it.value) (filter (it: it.value != null) entries)));
  entry = keys: value: {inherit keys value;};

  machineRules = keys: machine: let
    fault = (import ./hugepages.nix).fault {
      inherit (machine) memory;
      size = machine.hugepages;
      isDpu = machine ? model;
    };
    mtuRule = key: let
      port = machine.${key} or null;
    in
      require (port.mtu or null == null || port.interface != null) (keys ++ [key "mtu"]) "needs `interface` too";
  in
    require (fault == null) (keys ++ ["hugepages"]) fault ++ concatMap mtuRule ["fabric" "external"];

  dpuRules = keys: dpu:
    concatLists [
      (machineRules keys dpu)
      (require (ipOf dpu.link.host != ipOf dpu.link.dpu) (keys ++ ["link" "dpu"]) "is the host's address too")
      (require (dpu.windows == [] || dpu.model == "virtual") (keys ++ ["windows"])
        "a BlueField cannot map its host's memory; it reaches pools with the `doca` fabric")
      (unique (it: "${it.value} is listed twice") (map (entry (keys ++ ["windows"])) dpu.windows))
    ];

  nodeRules = name: let
    node = nodes.${name};
    at = keys: ["nodes" name] ++ keys;
    isWorker = elem "worker" node.roles;
    isOnFabric = elem "ingress" node.roles || isWorker && node.dpu == null;
  in
    concatLists [
      (require (node.roles != []) (at ["roles"]) "needs at least one of `worker`, `ingress`, `client` and `control`")
      (machineRules (at []) node)
      (require (node.fabric != null || !isOnFabric) (at ["fabric"])
        "a node in this role needs one, as in fabric = { address = \"10.10.0.11/24\" }")
      (unique (_: "is this node's on another network") [
        (entry (at ["dpu" "link" "interface"]) (node.dpu.link.interface or null))
        (entry (at ["fabric" "interface"]) (node.fabric.interface or null))
        (entry (at ["external" "interface"]) (node.external.interface or null))
      ])
      (ifPresent node.dpu (require isWorker (at ["dpu"]) "only a node with the role `worker` has one"))
      (ifPresent node.dpu (dpuRules (at ["dpu"]) node.dpu))
    ];

  addresses = owner: keys: machine: let
    claim = path: value: [(entry (keys ++ path) value // {inherit owner;})];
    onPort = key: ifPresent (machine.${key} or null) (claim [key "address"] (ipOf machine.${key}.address));
  in
    ifPresent machine.address (claim ["address"] "${lower machine.address} port ${
      if machine.ssh_port == null
      then "22"
      else toString machine.ssh_port
    }")
    ++ concatMap onPort ["fabric" "external"]
    ++ ifPresent (machine.dpu or null) (addresses "${owner}-dpu" (keys ++ ["dpu"]) machine.dpu);

  count = length (attrNames nodes);
in
  concatLists [
    (require (cluster.metrics_port < cluster.port || cluster.metrics_port > cluster.port + 2)
      ["cluster" "metrics_port"] "`port` and the two after it are taken")
    (require (count >= 1 && count <= 256) ["nodes"] "an inventory has 1 to 256 nodes, and this one has ${toString count}")
    (concatMap nodeRules (attrNames nodes))
    (require (withRole "worker" != []) ["nodes"] "no node has the role `worker`")
    (unique (it: "only one node can have the role `${it.value}`, and `${builtins.elemAt it.keys 1}` does")
      (concatMap (role: map (name: entry ["nodes" name "roles"] role) (withRole role)) ["ingress" "client" "control"]))
    (unique (it: "`${it.owner}` already has ${it.value}")
      (concatMap (name: addresses name ["nodes" name] nodes.${name}) (attrNames nodes)))
  ]
