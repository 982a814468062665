"""Reading an inventory, and placing an app on it. Nothing here opens a connection."""

import json
import subprocess
import tomllib
from ipaddress import ip_interface
from xml.etree import ElementTree

import pytest
import tomli_w

from harness import ROOT, offpath
from offpath import apps, installation
from offpath.base import archive
from offpath.base.errors import UsageError
from offpath.base.inventory import Inventory, place
from offpath.base.ssh import Login
from offpath.provision.deploy.secrets import secret_file
from offpath.targets import Local

NADINO = ROOT / "hosts/inventories/nadino.toml"
BOUTIQUE = installation.example("boutique")
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "a" * 43
SMALL = """\
[nodes.one]
roles = ["worker", "ingress"]
address = "one.invalid"
fabric = { address = "127.0.0.1/8" }
"""
DPU = '[nodes.one.dpu]\nmodel = "bluefield2"\nfabric = { address = "127.0.0.2/8" }\n'


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def write(text, name="inventory.toml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def nadino(**cluster):
    tables = tomllib.loads(NADINO.read_text())
    tables["cluster"] |= cluster
    return tables


def test_check_fills_in_the_defaults_and_what_it_prints_is_an_inventory_again(write):
    done = offpath("check", NADINO)
    found = json.loads(done.stdout)
    assert list(found["nodes"]) == ["client", "ingress", "worker1", "worker2"]
    dpu = found["nodes"]["worker1"]["dpu"]
    assert (dpu["rshim"], dpu["hugepages"], dpu["ssh_user"]) == ("/dev/rshim0", 2 << 30, "root")
    assert dpu["link"]["dpu"] == "192.168.100.2/30"
    assert apps.check(write(Inventory(NADINO).as_toml())) == found


def test_the_way_that_a_file_was_saved_does_not_matter(write):
    clean = f'[ssh]\nkeys = ["{KEY}"]\nuser = "Ada"\n{SMALL}{DPU}'
    expected = apps.check(write(clean))
    assert expected["ssh"]["keys"] == [KEY]
    loud = clean.replace("nodes.one", "NODES.One").replace("worker", "Worker")
    loud = loud.replace("bluefield2", "BlueField-2").replace("address", "Address")
    for variant in [loud, "\ufeff" + clean.replace("\n", "\r\n"), clean.encode("utf-16")]:
        assert apps.check(write(variant)) == expected


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("version = 2\nracks = 3\n" + SMALL, 1, "reads inventory version 1, not 2"),
        (SMALL + "adress = 'x'\n", 5, "unknown key `adress`"),
        (SMALL.replace("one.invalid", "-oProxyCommand=id"), 3, "host name or an IP address"),
        (SMALL.replace("one.invalid", "{{ 1 }}"), 3, "host name or an IP address"),
        (SMALL.replace("/8", ""), 4, "prefix length"),
        (SMALL.replace("ingress", "router"), 2, "unknown variant `router`"),
        (SMALL.replace('"worker", ', ""), 1, "no node has the role `worker`"),
        (SMALL.replace("nodes.one", "nodes.one-dpu"), 1, "is a DPU's"),
        (SMALL.replace("fabric", "external"), 1, "fabric: a node in this role needs one"),
        (SMALL + SMALL.replace("one", "two"), 6, "only one node can have the role `ingress`"),
        (SMALL + DPU.replace("0.2", "0.1"), 7, "`one` already has 127.0.0.1"),
        (SMALL + DPU + 'hugepages = "12 GB"\n', 8, "too little of the machine's 16 GiB"),
        (SMALL + "hugepages = 1024\n", 5, "not a count"),
        (SMALL + DPU + 'windows = ["/dev/dax0.0"]\n', 8, "a BlueField cannot map"),
        ('[cluster]\nfabric = "soft"\n' + SMALL, 2, "stays on one machine"),
        ('[cluster]\nname = "../x"\n' + SMALL, 2, "letters, digits or `-`"),
        (f'[ssh]\nkeys = ["{KEY}\\nssh-rsa x"]\n' + SMALL, 2, "not an SSH public key"),
        ('[ssh]\nkeys = ["-----BEGIN OPENSSH PRIVATE KEY----- x"]\n' + SMALL, 1, "a private key"),
        ("".join(f"[nodes.n{n}]\naddress='a'\n" for n in range(257)), 1, "1 to 256 nodes"),
    ],
    ids=lambda it: it if isinstance(it, str) and "\n" not in it else "",
)
def test_a_mistake_is_refused_with_its_place_and_cause(write, text, line, cause):
    with pytest.raises(UsageError) as refusal:
        apps.check(file := write(text))
    assert str(refusal.value).startswith(f"{file}:{line}:")
    assert cause in str(refusal.value)
    assert "BEGIN" not in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["deploy", BOUTIQUE], "an app's manifest, not an inventory"),
        (["run", "nadino/fig16", "--target", BOUTIQUE], "an app's manifest, not an inventory"),
        (["run", "nadino/fig16", "--target", "absent.toml"], "absent.toml: cannot be read"),
        (["deploy", "SMALL", "--only", "two"], "has no machine 'two', only one"),
        (["deploy", "SMALL", "--app", BOUTIQUE], "the app has 2 nodes, but only 1"),
        (["deploy", "SMALL", "--programs", "arm64=/"], "there is no offpathd in /"),
        (["up", "SMALL"], "inventory.toml"),
    ],
)
def test_bad_input_ends_a_command_before_it_connects(write, arguments, cause):
    done = offpath(*(write(SMALL) if it == "SMALL" else it for it in arguments))
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("cluster", "network", "dpu", "address"),
    [
        ({}, ("doca", "ring"), "worker2-dpu", "198.51.100.22:7400"),
        ({"engines": "host"}, ("verbs", "ring"), None, "198.51.100.12:7400"),
        ({"fabric": "tcp", "port": 9000}, ("tcp", "ring"), None, "198.51.100.12:9000"),
    ],
)
def test_an_engine_is_on_a_bluefield_only_with_doca(write, cluster, network, dpu, address):
    found = place(BOUTIQUE, write(tomli_w.dumps(nadino(**cluster))))
    assert (found["network"]["fabric"], found["network"]["channel"]) == network
    assert (found["nodes"]["worker2"]["dpu"], found["nodes"]["worker2"]["fabric"]) == (dpu, address)
    assert found["gateway"] == {"machine": "ingress", "listen": "203.0.113.13:8080", "trace": 0}


def test_a_host_and_its_engine_meet_on_their_data_ports():
    placed = place(BOUTIQUE, NADINO)["nodes"]["worker1"]
    assert (placed["agent"], placed["engine"]) == ("198.51.100.11:7401", "198.51.100.21:7402")


def test_check_warns_of_no_keys_and_of_addresses_in_no_common_subnet(write):
    tables = nadino()
    tables["ssh"]["keys"] = [KEY]
    assert offpath("check", write(tomli_w.dumps(tables))).stderr == ""
    tables["ssh"]["keys"] = []
    tables["nodes"]["worker2"]["dpu"]["fabric"]["address"] = "198.51.10.22/24"
    done = offpath("check", write(tomli_w.dumps(tables)))
    no_keys, apart = done.stderr.splitlines()
    assert (done.returncode, "`ssh.keys` is empty" in no_keys) == (0, True)
    assert "worker2-dpu (198.51.10.22/24) share no subnet" in apart


@pytest.mark.parametrize(
    ("address", "keys", "login"),
    [
        ("alias", {}, ("tester", 18322)),
        ("alias", {"ssh_user": "ada", "ssh_port": 22}, ("ada", 22)),
        ("other.example.org", {}, ("root", 22)),
        ("192.0.2.1", {}, ("root", 22)),
    ],
)
def test_an_alias_keeps_its_user_and_port_unless_the_inventory_has_its_own(
    write, address, keys, login
):
    write("Host alias 192.0.2.1\n  HostName 127.0.0.1\n  Port 18322\n  User tester", "config")
    node = {"address": address, "fabric": {"address": "192.0.2.11/24"}, **keys}
    inventory = Inventory(
        write(tomli_w.dumps({"ssh": {"config": "config"}, "nodes": {"one": node}}))
    )
    found = Login(inventory, inventory.machines["one"])
    assert (found.user, found.port) == login


def test_a_loopback_gateway_takes_one_address_and_no_tokens_in_the_clear(write, tmp_path):
    tables = nadino()
    del tables["nodes"]["ingress"]["external"]
    inventory = write(tomli_w.dumps(tables))
    assert place(BOUTIQUE, inventory)["gateway"]["listen"] == "192.0.2.13:8080"

    app = {"functions": {"f": {"command": ["true"]}}}
    app["routes"] = [{"path": "/", "function": "f", "tokens": "tokens"}]
    (file := tmp_path / "guarded.toml").write_text(tomli_w.dumps(app))
    with pytest.raises(UsageError, match=r"would send to 192\.0\.2\.13:8080 in the clear"):
        place(file, inventory)
    file.write_text(tomli_w.dumps(app | {"gateway": {"proxies": ["192.0.2.1"]}}))
    assert place(file, inventory)["gateway"]["machine"] == "ingress"


@pytest.mark.parametrize(
    ("fabric", "change", "cause"),
    [
        ("verbs", lambda nodes: nodes["worker1"].pop("fabric"), "must run on worker1 itself"),
        ("doca", lambda nodes: nodes["worker1"].pop("fabric"), "only for management"),
        ("doca", lambda nodes: nodes["worker2"].pop("dpu"), "worker2 has none"),
        (
            "verbs",
            lambda nodes: nodes["worker1"]["dpu"].update(model="virtual"),
            "0 free `windows`",
        ),
        ("doca", lambda nodes: nodes.pop("ingress"), "has the role `ingress`"),
    ],
)
def test_an_app_that_does_not_fit_is_refused(write, fabric, change, cause):
    tables = nadino(fabric=fabric)
    change(tables["nodes"])
    with pytest.raises(UsageError, match=cause):
        place(BOUTIQUE, write(tomli_w.dumps(tables)))


def part(write, name, key, inventory=SMALL):
    files = [write(inventory), write(name, "machine"), write(key, "key")]
    flags = [
        f"--{it}={file}"
        for it, file in zip(["inventory", "machine-file", "key-file"], files, strict=True)
    ]
    return [installation.offpathd(), "up", str(installation.example("echo")), *flags]


def test_a_part_needs_a_known_name_and_a_whole_key_and_never_prints_the_key(write):
    stranger, short = (
        subprocess.run(part(write, name, key), capture_output=True, text=True, timeout=20)
        for name, key in [("two\n", "5a" * 32), ("\ufeffOne\r\n", "5a" * 31)]
    )
    assert (stranger.returncode, "no such machine, only one" in stranger.stderr) == (2, True)
    assert (short.returncode, "not 64 hexadecimal digits" in short.stderr) == (2, True)
    assert "5a5a" not in short.stderr


def test_a_secret_is_made_once_and_a_damaged_one_is_not_replaced(write):
    inventory = Inventory(write(SMALL))
    file = secret_file(inventory, "cluster-key")
    key = file.read_text()
    assert secret_file(inventory, "cluster-key").read_text() == key
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    file.write_text(key[:10])
    with pytest.raises(UsageError, match="delete it for a new one"):
        secret_file(inventory, "cluster-key")


def test_a_folder_that_is_too_large_for_an_app_is_refused(write):
    with write("", "data").open("wb") as sparse:
        sparse.truncate(archive.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="a folder of its own"):
        archive.app(write("", "app.toml"), without=[])


def test_one_machine_can_be_a_worker_and_the_ingress(write, tmp_path):
    with Local(tmp_path) as target:
        fabric = target.reserve_address().partition(":")[2]
        cluster = f'[cluster]\nport = {fabric}\nlisten = "127.0.0.1:0"\n'
        command = part(write, "One\n", "5A" * 32, cluster + SMALL)
        target.start("part", [*command, "--metrics=127.0.0.1:0"])
        url = target.await_output("part", r"serving (\S+)")
        assert target.fetch(f"{url}/echo?hello").body == b"hello"


def test_cloudlab_s_profile_gives_the_addresses_that_its_inventory_expects():
    inventory = NADINO.with_name("cloudlab.toml")
    nodes = json.loads(offpath("check", inventory).stdout)["nodes"]
    profile = ElementTree.parse(inventory.with_suffix(".rspec"))
    ports = {it.get("client_id"): it.find(".//{*}ip") for it in profile.findall("{*}node")}
    given = {
        name: ip_interface((it.get("address"), it.get("netmask"))) for name, it in ports.items()
    }
    assert given == {name: ip_interface(it["fabric"]["address"]) for name, it in nodes.items()}
