"""`offpath kubernetes` and Figure 11, apart from the cluster that the other tests share."""

import hashlib
import io
import json
import os
import tarfile

import pytest

from harness import ROOT, offpath
from offpath import installation
from offpath.provision.kubernetes import images
from offpath.runner import execution
from offpath.targets import Local
from offpath_experiments.heteropod import fig11

#: `e_machine` in an ELF header.
MACHINES = {"amd64": 62, "arm64": 183}
INVENTORY = ROOT / "hosts/inventories/nadino.toml"


@pytest.mark.lambdas
def test_the_same_files_give_the_same_image():
    first, second = (images.idle(images.NAME).manifests[-1].digest for _ in range(2))
    assert first == second


@pytest.mark.lambdas
@pytest.mark.parametrize("only", ["amd64", pytest.param(None, marks=pytest.mark.full)])
def test_the_image_has_every_program_for_each_architecture(tmp_path, only):
    options = [f"--arch={only}"] if only else []
    done = offpath("kubernetes", "image", "-o", tmp_path / "image.tar", *options)
    assert (done.returncode, done.stdout) == (0, f"{images.NAME}\n"), done.stderr
    with tarfile.open(tmp_path / "image.tar") as archive:

        def blob(entry):
            content = archive.extractfile(f"blobs/{entry['digest'].replace(':', '/')}").read()
            assert entry["digest"] == f"sha256:{hashlib.sha256(content).hexdigest()}"
            return content

        [top] = json.load(archive.extractfile("index.json"))["manifests"]
        listed = [] if only else json.loads(blob(top))["manifests"]
        entries = {it["platform"]["architecture"]: it for it in listed} or {only: top}
        assert only or entries.keys() == MACHINES.keys()
        for architecture, entry in entries.items():
            [layer] = json.loads(blob(entry))["layers"]
            with tarfile.open(fileobj=io.BytesIO(blob(layer))) as files:
                heads = {it.name: files.extractfile(it).read(20) for it in files}
            compiled = {name: it[18] for name, it in heads.items() if it.startswith(b"\x7fELF")}
            assert {f"usr/bin/{it}" for it in images.PROGRAMS} < compiled.keys()
            assert any(it.endswith("/libibverbs.so.1") for it in compiled)
            assert "etc/libibverbs.d/mlx5.driver" in heads
            assert set(compiled.values()) == {MACHINES[architecture]}


def test_the_manifests_name_the_image_that_is_built():
    lines = [it for file in ROOT.glob("kubernetes/*.yaml") for it in file.read_text().splitlines()]
    assert {it.split()[-1] for it in lines if " image: " in it} == {images.NAME}


@pytest.mark.lambdas
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--arch", "riscv"], "--arch is amd64 or arm64"),
        (["--name", "Shop"], "is not REGISTRY/REPOSITORY:TAG"),
        (["--add", "no-such-program"], "there is no no-such-program for amd64"),
        (["--arch", "arm64", "--add", "/bin/sh"], "is not compiled for arm64"),
    ],
)
def test_a_bad_image_is_refused_and_leaves_no_file(tmp_path, arguments, cause):
    done = offpath("kubernetes", "image", "-o", tmp_path / "image.tar", *arguments)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert cause in done.stderr


def render(manifest, *more):
    return offpath("kubernetes", "app", manifest, "--inventory", INVENTORY, "--image", "x", *more)


def test_an_ingress_gets_a_daemonset_and_a_functions_words_stay_as_they_are(tmp_path):
    manifest = tmp_path / "words.toml"
    manifest.write_text(
        'functions.say_it = { command = ["echo", "$(A)"], env = { A = "$(B)" }, replicas = 3 }\n'
        'routes = [{ path = "/", function = "say_it" }]\n'
    )
    done = render(manifest)
    assert done.returncode == 0, done.stderr
    objects = {it["metadata"]["name"]: it for it in json.loads(done.stdout)["items"]}
    assert objects["words-gateway"]["kind"] == "DaemonSet"
    spec = objects["words-say-it"]["spec"]
    [container] = spec["template"]["spec"]["containers"]
    assert (spec["replicas"], container["command"][-1]) == (3, "$$(A)")
    assert container["env"] == [{"name": "A", "value": "$$(B)"}]


def test_an_app_that_cannot_run_as_pods_is_refused(tmp_path):
    (tmp_path / "tokens").write_text("a" * 32)
    (guarded := tmp_path / "app.toml").write_text(
        'functions.a.command = ["echo"]\n'
        'routes = [{ path = "/", function = "a", tokens = "tokens" }]'
    )
    for arguments, cause in [
        ([guarded, "--name", "guarded"], "do not reach a pod"),
        ([installation.example("echo"), "--name", "My App"], "cannot name anything 'My App'"),
        ([INVENTORY], "is an inventory"),
    ]:
        done = render(*arguments)
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr


def test_without_root_figure_11_is_skipped_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    execution.run([fig11.EXPERIMENT], Local, tmp_path, quick=True, seed=1)
    result = json.loads((tmp_path / "heteropod/fig11/result.json").read_text())
    assert result["status"] == "skipped"
    assert "needs root" in result["reason"]


@pytest.mark.root
@pytest.mark.lambdas
@pytest.mark.full
@pytest.mark.timeout(400)
def test_the_examples_run_in_the_sandbox(tmp_path):
    script = """set -e
        kubectl apply -f examples/kubernetes/sidecar.yaml
        kubectl wait --for=condition=Ready --timeout=120s pod/web
        kubectl exec web -- busybox wget -qO- http://127.0.0.1:15000/
        export NOTICES=$(kubectl get pod web -o jsonpath='{.status.podIP}'):8080
        offpath up examples/together/app.toml >&2 &
        trap "kill $!; wait" EXIT
        curl --retry 6 --retry-connrefused http://127.0.0.1:8080/notice
        curl 'http://127.0.0.1:8080/order?tea=2'
        curl -d '3 4 8' http://127.0.0.1:8080/summary
    """
    env = {"SHELL": "sh", "OFFPATH_STATE_DIR": str(tmp_path)}
    done = offpath("kubernetes", "sandbox", env=env, input=script, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "Hello from the app.\n2 tea: 600 cents\nmedian 4\n" in done.stdout
    assert "The proxy is on a-dpu." in done.stdout
