# `offpath deploy` starts an app on the roles' systems, over Soft-RoCE; k3s and Prometheus see them all.
self: {hostPkgs, ...}: let
  inherit (import (hostPkgs.path + "/nixos/tests/ssh-keys.nix") hostPkgs) snakeOilPrivateKey snakeOilPublicKey;
in {
  name = "offpath-cluster";

  defaults = {
    services.offpath.inventory = ./inventory.toml;
    users.users.root.openssh.authorizedKeys.keys = [snakeOilPublicKey];
    virtualisation = {
      cores = 2;
      diskSize = 4096;
      memorySize = 3072;
      interfaces = {
        eth1 = {
          vlan = 1;
          assignIP = true;
        };
        eth2.vlan = 2;
      };
    };
  };

  nodes = {
    control = {
      imports = [self.nixosModules.control];
      services.offpath.machine = "control";
    };
    ingress = {
      imports = [self.nixosModules.ingress];
      services.offpath.machine = "ingress";
    };
    # Like a role's image, it learns its name from the deployment.
    worker.imports = [self.nixosModules.worker];
  };

  testScript = ''
    start_all()
    for node in (control, ingress, worker):
        node.wait_for_unit("multi-user.target")
        node.wait_for_open_port(22)

    with subtest("nothing runs before its secrets come"):
        worker.fail("systemctl is-active offpath.service")
        worker.fail("systemctl is-active k3s.service")
        worker.succeed("grep -Ex 'HugePages_Total: +64' /proc/meminfo")

    with subtest("a deployed app answers"):
        control.succeed("install -D -m600 ${snakeOilPrivateKey} /root/.ssh/id_ecdsa")
        control.succeed("offpath deploy /etc/offpath/inventory.toml --app ${../../examples/echo}/app.toml")
        control.wait_until_succeeds("curl -sf -d hello http://192.168.1.2:8080/echo | grep -x hello")

    with subtest("every machine joins k3s"):
        control.wait_until_succeeds("k3s kubectl wait --for=condition=Ready node/control node/ingress node/worker")

    with subtest("the control node scrapes the app"):
        query = "http://127.0.0.1:9090/api/v1/query?query=offpath_http_requests_total"
        control.wait_until_succeeds(f"curl -sf '{query}' | grep -F 192.168.1.2")
  '';
}
