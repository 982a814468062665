"""What `offpath image build` refuses, and the parts of it that need no packages."""

import filecmp
import json
import re
import subprocess
import tarfile

import pytest

from bfb_files import stand_in_base
from harness import ROOT, offpath
from image_guests import write_inventory
from offpath import installation
from offpath.base.errors import UsageError
from offpath.base.inventory import Inventory
from offpath.provision.image import heteropod, output, payload, roles, services
from offpath.provision.image.spec import Spec
from offpath.provision.image.tree import Tree

pytestmark = pytest.mark.lambdas

NADINO = ROOT / "hosts/inventories/nadino.toml"


def make_deb(folder, name, architecture, files=(), postinst=None, depends=None):
    tree = Tree(folder / name)
    fields = {"Package": name, "Version": "1", "Architecture": architecture, "Depends": depends}
    fields |= {"Maintainer": "Offpath", "Description": "For a test"}
    tree.write("DEBIAN/control", "".join(f"{k}: {v}\n" for k, v in fields.items() if v))
    if postinst:
        tree.write("DEBIAN/postinst", f"#!/bin/sh\n{postinst}\n", 0o755)
    for path, text in dict(files).items():
        tree.write(path, text)
    subprocess.run(["dpkg-deb", "--build", tree.root], check=True, capture_output=True)
    return folder / f"{name}.deb"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_inventory(folder)
    make_deb(folder, "doca", "arm64")
    stand_in_base(folder / "old.bfb", versions=(0, 1))
    (folder / "text.deb").write_text("not a package")
    (folder / "empty").mkdir()
    return folder


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("switch", "there is no role 'switch'; use worker"),
        ("dpu", "name the DPU's model"),
        ("control --inventory lab.toml", "has no machine for a control image"),
        ("worker --format iso", "there is no format 'iso'"),
        ("worker --base old.bfb", "only a DPU boots a BFB"),
        ("bf3 --base old.bfb", "has no firmware for a BlueField-3"),
        ("worker --package doca.deb", "doca.deb is for arm64, but a worker image needs amd64"),
        ("worker --package text.deb", "is not a Debian package"),
        ("worker --package ./empty", "holds no .deb file"),
        ("worker --package=-oAPT::X=1", "neither a package's name nor a .deb"),
        ("worker --kernel gone.deb", "there is no file gone.deb"),
        ("worker --programs empty", "has no offpathd"),
        ("ingress --fstack empty", "has no lib/libfstack.a"),
        ("worker --k3s id --inventory lab.toml", "k3s has no server"),
        ("dpu --k3s {x86} --inventory {nadino}", "is not a program for arm64"),
        ("worker --grafana doca.deb", "it runs on the control node"),
        ("worker --append=a\nb", "must be one line"),
        ("worker --out .", "is no part of an image"),
    ],
)
def test_bad_input_is_refused_before_any_work(inputs, words, cause):
    before = sorted(inputs.iterdir())
    words = [it.format(x86=installation.offpathd(), nadino=NADINO) for it in words.split(" ")]
    done = offpath("image", "build", *words, cwd=inputs)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert sorted(inputs.iterdir()) == before


@pytest.mark.parametrize("name", ["BlueField-2", "bf2", "dpu-bluefield2", "DPU"])
def test_a_role_has_several_spellings(name):
    assert roles.find(name, Inventory(NADINO)).name == "bluefield2"


def test_an_image_is_replaced_whole_or_not_at_all(tmp_path):
    def write(name, then=lambda: None):
        with output.replacing(tmp_path / "out") as folder:
            (folder / name).touch()
            (folder / output.INDEX).write_text(json.dumps({"files": [name]}))
            then()

    def files():
        return sorted(str(it.relative_to(tmp_path)) for it in tmp_path.rglob("*"))

    write("first")
    write("second")
    with pytest.raises(ZeroDivisionError):
        write("third", then=lambda: 1 / 0)
    assert files() == ["out", "out/image.json", "out/second"]
    with pytest.raises(UsageError, match="notes in it is no part of an image"):
        write("fourth", then=(tmp_path / "out/notes").touch)
    assert files() == ["out", "out/image.json", "out/notes", "out/second"]


def test_a_link_in_an_image_leads_nowhere_outside_it(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    tree = Tree(tmp_path / "root")
    tree.link("absolute", str(outside))
    tree.link("relative", "../outside")
    tree.link("last", str(outside / "file"))
    for path in ("absolute/file", "relative/file", "last"):
        tree.write(path, "text")
        assert tree.find(path).read_text() == "text"
    assert list(outside.iterdir()) == []


def services_of(role, folder, file=NADINO, **options):
    inventory, tree = Inventory(file), Tree(folder)
    services.install(tree, Spec(role=roles.find(role, inventory), inventory=inventory, **options))
    return tree


def test_the_control_node_scrapes_every_machine_that_serves(tmp_path):
    config = services_of("client", tmp_path).find("etc/prometheus/offpath.yml")
    subprocess.run([installation.which("promtool"), "check", "config", config], check=True)
    job, _inbox = json.loads(config.read_text())["scrape_configs"]
    addresses = ["192.0.2.11", "192.0.2.12", "192.0.2.13", "198.51.100.21", "198.51.100.22"]
    assert sorted(job["static_configs"][0]["targets"]) == [f"{it}:7409" for it in addresses]


@pytest.mark.parametrize(
    ("has_management", "server", "dpu"),
    [(False, "198.51.100.14", "198.51.100.21"), (True, "192.0.2.14", "192.0.2.21")],
)
def test_k3s_runs_on_a_network_that_the_dpus_are_on(
    tmp_path, monkeypatch, has_management, server, dpu
):
    # Its container needs an arm64 build that takes minutes.
    monkeypatch.setattr(heteropod, "install", lambda *_: None)
    (k3s := tmp_path / "k3s").touch()
    text = NADINO.read_text()
    for n in (1, 2) * has_management:
        text = text.replace(f"worker{n}.dpu]", f'worker{n}.dpu]\naddress = "192.0.2.2{n}"')
    (lab := tmp_path / "lab.toml").write_text(text)
    for role in ("control", "bluefield2"):
        tree = services_of(role, tmp_path / "root", lab, k3s=k3s)
    found = {it.name: json.loads(it.read_text()) for it in tree.find("etc/offpath/k3s").iterdir()}
    assert sorted(found) == ["client.server", "worker1-dpu.agent", "worker2-dpu.agent"]
    assert found["worker1-dpu.agent"]["server"] == f"https://{server}:6443"
    assert (found["client.server"]["node-ip"], found["worker1-dpu.agent"]["node-ip"]) == (
        server,
        dpu,
    )
    assert found["worker2-dpu.agent"]["node-label"] == ["offpath/dpu=bluefield2"]
    assert set(found["client.server"]["tls-san"]) == {"192.0.2.14", server}

    # Flannel is given the interface that has that address.
    tree.write("usr/bin/offpath-k3s-identity", "#!/bin/sh\necho worker1-dpu\n", 0o755)
    tree.write("usr/bin/ip", f'#!/bin/sh\n[ "$5" = {dpu} ] && echo "7: port7 inet $5/24"\n', 0o755)
    tree.write("usr/bin/k3s", '#!/bin/sh\necho "$@"\n', 0o755)
    start = tree.find("usr/bin/offpath-k3s").read_text().replace("/etc/", "etc/")
    variables = {"PATH": f"{tree.root}/usr/bin:/usr/bin"}
    said = subprocess.check_output(["sh", "-c", start], cwd=tree.root, env=variables, text=True)
    assert said.endswith("--flannel-iface port7\n")


@pytest.mark.full
def test_with_k3s_every_node_can_split_pods_and_the_server_applies_the_manifests(tmp_path):
    (k3s := tmp_path / "k3s").touch()
    settings = {}
    for name in ("bluefield2", "control"):
        tree = services_of(name, tmp_path / name, NADINO, k3s=k3s)
        architecture = roles.find(name, None).architecture
        payload.stage(architecture, tree.root)
        for file in tree.find("etc/offpath/k3s").iterdir():
            settings[file.stem] = json.loads(file.read_text())
            chain = json.loads(tree.find(settings[file.stem]["flannel-cni-conf"]).read_text())
            plugin = tree.find(f"var/lib/rancher/k3s/data/cni/{chain['plugins'][-1]['type']}")
            assert filecmp.cmp(plugin, installation.binaries(architecture) / "offpath-netns")
        with tarfile.open(tree.find("var/lib/rancher/k3s/agent/images/offpath.tar")) as archive:
            [image] = json.load(archive.extractfile("index.json"))["manifests"]
        assert tree.has("var/lib/rancher/k3s/server") == (name == "control")

    manifests = "".join(
        it.read_text() for it in tree.find("var/lib/rancher/k3s/server/manifests").iterdir()
    )
    assert set(re.findall(r"image: (\S+)", manifests)) == {
        image["annotations"]["io.containerd.image.name"]
    }
    assert manifests.count("@/etc/offpath/netns-link") == 2
    [argument] = settings["client"]["kube-scheduler-arg"]
    scheduler = tree.find(argument.removeprefix("config=")).read_text()
    assert "urlPrefix: http://198.51.100.21:7410" in scheduler
    assert "kubeconfig: /var/lib/rancher/k3s/" in scheduler
    labels = [settings[it]["node-label"] for it in ("worker1-dpu", "worker2-dpu")]
    dpu = "offpath/dpu=bluefield2"
    assert labels == [[dpu, "heteropod.offpath/extender=true"], [dpu]]
