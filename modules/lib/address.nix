{
  # "10.10.0.11/24" -> "10.10.0.11"
  ipOf = address: builtins.head (builtins.split "/" address);

  endpoint = host: port:
    if builtins.match ".*:.*" host == null
    then "${host}:${toString port}"
    else "[${host}]:${toString port}";

  isIp = host: builtins.match "[0-9.]+|.*:.*" host != null;
}
