# Every key of an inventory and its default, as in docs/inventory.md.
refuse: let
  inherit (builtins) elem filter listToAttrs match;
  inherit (import ./fields.nix refuse) andThen default folded keyword list matching named optional size table text trimmed within;

  themselves = words:
    listToAttrs (map (word: {
        name = word;
        value = word;
      })
      words);
  roles = ["worker" "ingress" "client" "control"];

  # What passes these is safe in a unit file and in a shell's word.
  name = matching folded "[a-z0-9]([a-z0-9-]{0,57}[a-z0-9])?" "a name is 1 to 59 letters, digits or `-`, like a host name";
  user = matching text "[A-Za-z0-9_.@][A-Za-z0-9_.@-]{0,31}" "is not a user's name";
  interface = matching text "[A-Za-z0-9_.][A-Za-z0-9_.-]{0,14}" "is not the name of a network interface, as `ip link` shows them";
  device = matching text "/[^[:cntrl:]]*" "must be an absolute path";

  octet = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
  ipv6 = "[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*";
  host =
    matching trimmed "[A-Za-z0-9_.][A-Za-z0-9_.-]{0,252}|${ipv6}"
    "must be a host name or an IP address alone; see `ssh_port` and `ssh_user`";
  subnetAddress = keys: value: let
    cause = "must be an address with its prefix length, such as \"10.10.0.11/24\"";
    address = matching folded "(${octet}[.]){3}${octet}/(3[0-2]|[12][0-9]|[1-9])|${ipv6}/(12[0-8]|1[01][0-9]|[1-9][0-9]?)" cause keys value;
    isOneMachine = match "(0[.]0[.]0[.]0|::)/.*|(22[4-9]|23[0-9])[.].*|ff..:.*" address == null;
  in
    if isOneMachine
    then address
    else refuse keys cause;

  publicKey = keys: value:
    if builtins.length (builtins.split "PRIVATE KEY" (text keys value)) > 1
    then refuse keys "is a private key; keep it out of this file, and give the line in its .pub file"
    else
      matching trimmed "(ssh|ecdsa|sk)-[!-~]* +AAAA[A-Za-z0-9+/=]{64}[A-Za-z0-9+/=]*( [^[:cntrl:]]*)?"
      "is not an SSH public key, which is one line such as \"ssh-ed25519 AAAAC3…\""
      keys
      value;

  port = table {
    address = subnetAddress;
    interface = optional interface;
    mtu = optional (within 1280 9978);
  };

  machine = {
    ssh_port = optional (within 1 65535);
    ssh_user = optional user;
    host_key = optional publicKey;
    memory = optional size;
    hugepages = default 0 size;
  };

  dpu = table (machine
    // {
      model = keyword (themselves ["bluefield2" "bluefield3" "virtual"]
        // {
          bf2 = "bluefield2";
          bf3 = "bluefield3";
          bluefield-2 = "bluefield2";
          bluefield-3 = "bluefield3";
        });
      address = optional host;
      fabric = port;
      rshim = optional device;
      link = default {} (table {
        interface = optional interface;
        host = default "192.168.100.1/30" subnetAddress;
        dpu = default "192.168.100.2/30" subnetAddress;
      });
      windows = default [] (list device);
    });

  node = table (machine
    // {
      roles = andThen (default ["worker"] (list (keyword (themselves roles)))) (_: given: filter (role: elem role given) roles);
      address = host;
      fabric = optional port;
      external = optional port;
      dpu = optional dpu;
    });

  nodeName = andThen name (keys: it:
    if match ".*-dpu" it != null
    then refuse keys "a name that ends in `-dpu` is a DPU's; describe it under `dpu`"
    else it);
in
  table {
    version = default 1 (within 1 1);
    cluster = default {} (table {
      name = default "offpath" name;
      fabric = default "tcp" (keyword (themselves ["tcp" "verbs" "doca"]));
      engines = default "auto" (keyword (themselves ["auto" "host"]));
      app = optional text;
      listen = optional (matching text "[^[:space:]]+:[0-9]{1,5}" "must be HOST:PORT");
      port = default 7400 (within 1024 65533);
      metrics_port = default 7409 (within 1024 65535);
    });
    ssh = default {} (table {
      user = optional user;
      keys = default [] (list publicKey);
      identity = optional text;
      config = optional text;
    });
    nodes = default {} (named nodeName node);
  }
