# The dashboard's module works by itself, and Grafana loads what it provisions.
self: {
  name = "offpath-dashboard";

  nodes.machine = {
    imports = [self.nixosModules.dashboard];
    services.offpath.dashboard.enable = true;
  };

  testScript = ''
    machine.wait_for_open_port(9090)
    machine.wait_for_open_port(3000)
    machine.wait_until_succeeds("curl -sf http://127.0.0.1:3000/api/search | grep -F 'Data plane'")
    machine.fail("curl -sf -u admin:admin http://127.0.0.1:3000/api/admin/settings")
  '';
}
