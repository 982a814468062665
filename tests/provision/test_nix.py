"""Our own Nix logic under a real evaluator. What needs nixpkgs is left to `ci/check-flake`."""

import json
import re
import shutil
import subprocess

import pytest

from harness import ROOT, offpath
from offpath import installation

pytestmark = pytest.mark.lambdas

KEY = "ssh-ed25519 " + "AAAAC3NzaC1lZDI1NTE5AAAAI".ljust(68, "x") + " Me@Desk"
WORKER = '[nodes.a]\naddress = "a.test"\nfabric = { address = "10.0.0.1/24" }\n'
DPU = WORKER + '[nodes.a.dpu]\nmodel = "bf2"\nfabric = { address = "10.0.0.2/24" }\n'
SECOND = '[nodes.b]\naddress = "b.test"\nfabric = { address = "10.0.0.3/24" }\n'
EVERY_KEY = f"""
Version = 1
[CLUSTER]
Name = " Lab-1 "
fabric = "VERBS"
engines = "Host"
app = "/apps/Shop/app.toml"
listen = "0.0.0.0:8081"
port = 8000
metrics_port = 8003
[ssh]
user = "Admin"
keys = ["  {KEY} "]
identity = "/keys/Lab"
config = "/keys/Config"
[nodes.Left]
Roles = ["Control", "worker", "ingress", "worker"]
address = " Left.Example.org "
ssh_port = 2222
ssh_user = "Other"
host_key = "{KEY}"
memory = "1.5 TiB"
hugepages = 4194304
fabric = {{ interface = "Eth1", address = "FD00::1/64", mtu = 9000 }}
external = {{ interface = "eth2", address = "10.1.0.1/16" }}
[nodes.Left.DPU]
model = "Virtual"
address = "fd00::99"
memory = "4gb"
hugepages = "0512M"
fabric = {{ address = "fd00::2/64" }}
link = {{ interface = "eth3", host = "10.2.0.1/30", dpu = "10.2.0.2/30" }}
windows = ["/dev/dax0.0", "/dev/dax1.0"]
[nodes.right]
address = "192.0.2.2"
memory = "2.25 Gi"
[nodes.right.dpu]
model = "BlueField-3"
hugepages = "8 GiB"
rshim = "/dev/rshim1"
fabric = {{ address = "fd00::3/64" }}
"""


def nix(*arguments):
    flags = ["--extra-experimental-features", "nix-command", "--store", "dummy://", "--offline"]
    command = ["nix", *flags, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=installation.environment())


def evaluate(expression, file):
    """`expression` may use the folder `lib` and the inventory `file`."""
    lib = ROOT / "modules/lib"
    names = f"lib = /. + {json.dumps(str(lib))}; file = /. + {json.dumps(str(file))};"
    return nix("eval", "--impure", "--json", "--expr", f"let {names} in {expression}")


def read(file):
    return evaluate("import (lib + /inventory.nix) file", file)


def parsed(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        file = tmp_path / "inventory.toml"
        file.write_bytes(text.encode(encoding))
        return file

    return save


@pytest.mark.parametrize(
    "file",
    [
        "hosts/inventories/cloudlab.toml",
        "hosts/inventories/nadino.toml",
        "templates/lab/inventory.toml",
        "tests/nixos/inventory.toml",
    ],
)
def test_nix_reads_our_inventories_as_offpath_does(file):
    assert parsed(read(ROOT / file)) == parsed(offpath("check", ROOT / file))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(WORKER, id="defaults"),
        pytest.param(DPU, id="a DPU's defaults"),
        pytest.param(EVERY_KEY, id="every key"),
        pytest.param("\ufeff" + EVERY_KEY.replace("\n", "\r\n"), id="BOM and CRLF"),
        pytest.param(DPU.replace("\n", "\r"), id="CR"),
    ],
)
def test_nix_fills_in_the_same_defaults(saved, text):
    file = saved(text)
    assert parsed(read(file)) == parsed(offpath("check", file))


REFUSED = [
    (DPU + 'hugepages = "12 GB"', "nodes.a.dpu.hugepages: 11.2 GiB leaves too little of"),
    (DPU + "hugepages = 8589934593", "at most 50%"),
    (WORKER + 'memory = "10 GiB"\nhugepages = "9.1 GiB"', "machine's 10 GiB; reserve at most 90%"),
    (WORKER + "hugepages = 1024", "not a count"),
    (WORKER + 'memory = "plenty"', "nodes.a.memory: must be a size"),
    (WORKER + "memory = -1", "nodes.a.memory: must be a size"),
    (WORKER + 'adress = "x"', "nodes.a.adress: is an unknown key"),
    (WORKER + 'ADDRESS = "x"', "nodes.a.address: is given twice"),
    (WORKER + 'roles = ["boss"]', "nodes.a.roles.0: must be one of"),
    (WORKER + 'roles = "worker"', "must be a list"),
    (WORKER + "roles = []", "needs at least one"),
    (WORKER + 'roles = ["client"]', "no node has the role `worker`"),
    (WORKER + 'ssh_user = "a b"', "is not a user's name"),
    (WORKER + "ssh_port = 65536", "from 1 to 65535"),
    (WORKER.replace("a.test", "a;reboot"), "must be a host name"),
    (WORKER.replace("/24", ""), "with its prefix length"),
    (WORKER.replace("10.0.0.1", "10.0.0.256"), "with its prefix length"),
    (WORKER.replace("10.0.0.1", "0.0.0.0"), "with its prefix length"),
    (WORKER.replace(" }", ", mtu = 9000 }"), "needs `interface` too"),
    (WORKER.replace(" }", ', interface = "e\\n[X]" }'), "not the name of a network interface"),
    (WORKER.replace("nodes.a", "nodes.a-dpu"), "is a DPU's"),
    (WORKER.replace("nodes.a", 'nodes."a b"'), "a name is 1 to 59"),
    ('[nodes.a]\naddress = "a.test"', "nodes.a.fabric: a node in this role needs one"),
    (WORKER + '[nodes.a.dpu]\nmodel = "bf3"', "nodes.a.dpu.fabric: is missing"),
    (DPU + 'windows = ["/dev/dax0.0"]', "cannot map its host's memory"),
    (DPU + 'link.dpu = "192.168.100.1/30"', "is the host's address too"),
    (DPU.replace("10.0.0.2", "10.0.0.1"), "`a` already has 10.0.0.1"),
    (WORKER + SECOND.replace("b.test", "A.test"), "`a` already has a.test port 22"),
    (f'{WORKER}roles = ["worker", "control"]\n{SECOND}roles = ["control"]', "only one node"),
    ("version = 2\n" + WORKER, "version: must be"),
    ('[cluster]\nfabric = "soft"\n' + WORKER, "cluster.fabric: must be one of"),
    ("[cluster]\nmetrics_port = 7402\n" + WORKER, "the two after it are taken"),
    ('[ssh]\nkeys = ["changeme"]\n' + WORKER, "ssh.keys.0: is not an SSH public key"),
    ('[ssh]\nkeys = ["-----BEGIN OPENSSH PRIVATE KEY-----"]\n' + WORKER, "is a private key"),
    ("[cluster]\n", "has 1 to 256 nodes"),
    (WORKER + "address =", "while reading the inventory"),
    (WORKER + "#" * (1 << 20), "at most 1 MiB"),
]


@pytest.mark.parametrize(("text", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_nix_refuses_what_offpath_refuses(saved, text, cause):
    file = saved(text)
    # Only the version is asked for, so the reader must not wait until the mistake is used.
    done = evaluate("(import (lib + /inventory.nix) file).version", file)
    assert done.returncode == 1
    # Nix also quotes the reader's source, but never with the file's name.
    assert any(str(file) in line and cause in line for line in done.stderr.splitlines()), (
        done.stderr
    )
    assert subprocess.run([installation.offpathd(), "check", file]).returncode == 2


def test_nix_says_what_it_cannot_read(saved):
    assert "only if it is UTF-8" in read(saved(WORKER, "utf-16")).stderr
    assert "app.toml: is an app's manifest" in read(installation.example("echo")).stderr


def test_each_node_and_dpu_is_a_machine(saved):
    expression = "import (lib + /machines.nix) (import (lib + /inventory.nix) file)"
    machines = parsed(evaluate(expression, saved(EVERY_KEY)))
    assert {name: (it["roles"], it["address"]) for name, it in machines.items()} == {
        "left": (["worker", "ingress", "control"], "Left.Example.org"),
        "left-dpu": (["virtual"], "fd00::99"),
        "right": (["worker"], "192.0.2.2"),
        "right-dpu": (["bluefield3"], "fd00::3"),
    }
    assert machines["left"]["ports"] == {
        "fabric": {"interface": "Eth1", "address": "fd00::1/64", "mtu": 9000},
        "external": {"interface": "eth2", "address": "10.1.0.1/16", "mtu": None},
        "link": {"interface": "eth3", "address": "10.2.0.1/30", "mtu": None},
    }
    assert list(machines["right"]["ports"]) == ["link"]
    assert machines["right-dpu"]["ports"] == {}


def tracked(*patterns):
    command = ["git", "ls-files", "-z", *patterns]
    return subprocess.check_output(command, cwd=ROOT, text=True).split("\0")[:-1]


def test_every_path_that_nix_names_is_in_the_flake():
    """Nix would notice a file that has moved only when it evaluates that line, with nixpkgs."""
    command = ["nix-instantiate", "--store", "dummy://", "--parse", *tracked("*.nix")]
    syntax = subprocess.check_output(command, cwd=ROOT, text=True, env=installation.environment())
    named = set(re.findall(re.escape(f"{ROOT}/") + r"([\w@./-]+)", syntax))
    assert "pkgs/systemd/fstack.conf" in named
    assert [path for path in sorted(named) if not tracked(path)] == []


def test_the_shared_units_name_no_program_that_nixos_lacks():
    units = tracked("pkgs/systemd", "dpu-images/bluefield")
    text = "".join((ROOT / unit).read_text() for unit in units)
    # pkgs/units.nix rewrites the one, and NixOS has the other.
    assert set(re.findall(r"(?<![\w.])/(?:usr|s?bin|lib)/[\w/.-]+", text)) == {
        "/usr/bin/offpathd",
        "/bin/sh",
    }


@pytest.mark.full
@pytest.mark.parametrize("nix", ["nix", "nix-unstable"])
def test_the_template_locks_once_it_has_the_checkout_s_path(tmp_path, nix):
    def repository(folder):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init"], ["add", "."], [*identity, "commit", "--message=first"]):
            subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)

    (checkout := tmp_path / "offpath").mkdir()
    for name in ("flake.nix", "flake.lock"):
        shutil.copy(ROOT / name, checkout)
    lab = shutil.copytree(ROOT / "templates/lab", tmp_path / "lab")
    text = (lab / "flake.nix").read_text()
    (lab / "flake.nix").write_text(text.replace("/path/to/offpath", str(checkout)))
    for folder in (checkout, lab):
        repository(folder)
    command = [installation.program(nix), "--extra-experimental-features", "nix-command flakes"]
    command += ["--store", tmp_path / "store", "--offline", "--option", "build-users-group", ""]
    variables = installation.environment() | {"HOME": str(tmp_path)}
    subprocess.run([*command, "flake", "lock"], cwd=lab, env=variables, check=True)
    locked, own = (json.loads((it / "flake.lock").read_text())["nodes"] for it in (lab, ROOT))
    assert locked["nixpkgs"]["locked"] == own["nixpkgs"]["locked"]
    assert locked["offpath"]["locked"]["url"] == f"file://{checkout}"
