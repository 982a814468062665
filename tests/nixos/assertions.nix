# Mistakes that must stop an evaluation, and promises about what is evaluated. It fails without a build.
{
  self,
  nixpkgs,
  pkgs,
}: let
  inherit (nixpkgs) lib;

  system = settings:
    (lib.nixosSystem {
      modules = [
        self.nixosModules.default
        self.nixosModules.dashboard
        {
          nixpkgs = {inherit pkgs;};
          boot.isContainer = true;
          system.stateVersion = "26.05";
          services.offpath = {enable = true;} // settings;
        }
      ];
    })
    .config;
  nadino = machine: settings:
    system ({
        inherit machine;
        inventory = ../../hosts/inventories/nadino.toml;
      }
      // settings);
  splitting = machine: settings:
    nadino machine {
      k3s.enable = true;
      heteropod = {enable = true;} // settings;
    };

  refusals = config: map (it: lib.trim it.message) (lib.filter (it: !it.assertion) config.assertions);
  refuses = words: config: let
    said = refusals config;
  in
    if lib.length said == 1 && lib.hasInfix words (lib.head said)
    then lib.head said
    else throw "expected one failed assertion with \"${words}\", and got ${builtins.toJSON said}";

  report = lib.concatLines [
    (refuses "11.2 GiB leaves too little of the machine's 16 GiB" (nadino "worker1-dpu" {hugepages = "12 GB";}))
    (refuses "not a count" (system {hugepages = 1024;}))
    (refuses "the inventory has only client, ingress" (nadino "worker9" {}))
    (refuses "no server to join" (system {k3s.enable = true;}))
    (refuses "turn services.offpath.k3s.enable on" (nadino "worker1" {heteropod.enable = true;}))
    (refuses "DPUs are [worker1-dpu, worker2-dpu]" (splitting "client" {extender = "worker1";}))
    (refuses "F-Stack needs hugepages" (system {fstack.prefix = pkgs.emptyDirectory;}))
  ];

  dpu = nadino "Worker1-DPU" {
    doca.sdk = pkgs.emptyDirectory;
    k3s.enable = true;
    network.enable = true;
    ssh.enable = true;
  };
  ingress = nadino "ingress" {fstack.prefix = pkgs.emptyDirectory;};
  server = (splitting "client" {extender = "Worker2-DPU";}).services.k3s;
  isLabelled = machine: lib.elem "--node-label=heteropod.offpath/extender=true" (splitting machine {}).services.k3s.extraFlags;
  built = config: lib.seq config.services.offpath.package.drvPath config.services.offpath.package;

  promises = {
    "a sound system is not refused" = refusals ingress == [];
    "a DPU reserves its hugepages" = lib.elem "hugepages=1024" dpu.boot.kernelParams;
    "a DPU has its address" = dpu.systemd.network.networks."10-offpath-fabric".address == ["198.51.100.21/24"];
    "a DPU joins the control node on the fabric" = dpu.services.k3s.serverAddr == "https://198.51.100.14:6443";
    "Flannel follows its address" = lib.all (it: lib.hasInfix it dpu.systemd.services.k3s.preStart) ["198.51.100.21" "flannel-iface"];
    "the server applies HeteroK8s" = lib.hasInfix "@/etc/offpath/netns-link" server.manifests."offpath-netns.yaml".source.text;
    "the manifests run the flake's image" = lib.any (it: lib.hasInfix "image: ${it.imageName or ""}:${it.imageTag or ""}\n" server.manifests."offpath-webhook.yaml".source.text) server.images;
    "the scheduler has the extender" = lib.any (lib.hasPrefix "--kube-scheduler-arg=config=") server.extraFlags;
    "only the first DPU runs the extender" = isLabelled "worker1-dpu" && !isLabelled "worker2-dpu";
    "the overlay gives the flake's packages" = (pkgs.extend self.overlays.default).offpath-daemons.drvPath == (built (system {})).drvPath;
    "SSH takes no password" = !dpu.services.openssh.settings.PasswordAuthentication;
    "DOCA turns its feature on" = (built dpu).cargoBuildFeatures == ["doca"];
    "F-Stack turns its feature on" = (built ingress).cargoBuildFeatures == ["fstack"];
  };
  broken = lib.attrNames (lib.filterAttrs (_: holds: !holds) promises);
in
  assert lib.assertMsg (broken == []) "it is not true that ${lib.concatStringsSep ", or that " broken}";
    pkgs.writeTextFile {
      name = "offpath-assertions";
      text = report;
      passthru = {inherit report;};
    }
