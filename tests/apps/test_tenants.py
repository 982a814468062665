"""Tenants are kept from each other's files, variables, processes, metrics and CPU time."""

import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import App, eventually, remove_landlock
from metrics import Page
from offpath import apps
from offpath.base import machine

REFUSED = {"FileNotFoundError", "OSError", "PermissionError"}
TOKEN = "a-token-for-the-gateway"
USERS = [pytest.param(True, id="nobody"), pytest.param(False, id="own user")]
MARKERS = {"OPERATORS": "marker", "SHARED": "marker"}


def write(file, text="marker"):
    file.parent.mkdir(exist_ok=True)
    file.parent.chmod(0o777)
    file.write_text(text)
    file.chmod(0o666)
    return file


def changes(file):
    """Each way to change a file, or what its name leads to."""
    return [
        f"Path('{file}').write_text('')",
        f"os.truncate('{file}', 0)",
        f"os.unlink('{file}')",
        f"os.rename('{file}', '{file}.old')",
        f"os.link('{file}', '{file}.link')",
        f"os.replace('{file.with_name('beside')}', '{file}')",
        f"os.rename('{file.parent}', '{file.parent}.old')",
    ]


def got_through(app, function, sources):
    return [it for it in sources if app.evaluate(function, it) not in REFUSED]


def save(manifest, file):
    return write(file, apps.as_toml(manifest))


@pytest.fixture(scope="module", params=USERS)
def town(stage, runc, request):
    """`a` has the manifest's folder, in which `b` has its own. `boxed` is `a` in a container."""
    top = stage.folder()
    town = SimpleNamespace(own=write(top / "own"), others=write(top / "b/data"), top=top)
    town.tokens, town.volume = write(top / "tokens", TOKEN), write(top / "volume/kept").parent
    write(top / "beside")
    a = {"tenant": "a", "volumes": ["volume"], "env": {"OWN": "a's"}, "pass_env": ["SHARED"]}
    functions = {"a": a, "boxed": {**a, "start": "warm"}, "b": {"tenant": "b", "directory": "b"}}
    functions["b"]["env"] = {"PASSWORD": "b's"}
    manifest = stage.evaluators(functions, tenants={"a": {}, "b": {"weight": 3}})
    manifest["routes"].append({"path": "/private", "function": "b", "tokens": "tokens"})
    town.manifest = save(manifest, top / "app.toml")
    with App(stage, town.manifest, as_nobody=request.param, env=MARKERS) as town.app:
        yield town


@pytest.fixture(params=["a", "boxed"])
def a(request):
    return request.param


def test_a_tenant_reads_only_the_system_and_its_own_directory(town, a, tmp_path):
    assert town.app.evaluate(a, "Path('own').read_text()") == "marker"
    assert town.app.evaluate("b", "Path('data').read_text()") == "marker"
    assert town.app.evaluate(a, "Path('/etc/passwd').read_text()[:5]") == "root:"
    files = [town.others, town.tokens, town.manifest, write(tmp_path / "users"), Path(__file__)]
    files.append(Path(f"/proc/{town.app.process.pid}/root{town.others}"))
    assert got_through(town.app, a, [f"Path('{it}').read_text()" for it in files]) == []
    assert town.app.evaluate(a, "os.listdir('b')") in ([], "FileNotFoundError")


def test_a_tenant_writes_only_its_private_folders_and_its_volumes(town, a):
    before = {it: it.read_text() for it in (town.own, town.others, town.tokens, town.manifest)}
    tries = [source for file in before for source in changes(file)]
    tries += [f"os.chmod('{it}', 0o600)" for it in before]
    tries += ["Path('new').touch()", "Path('/usr/new').touch()", "Path('/new').touch()"]
    assert got_through(town.app, a, tries) == []
    for folder in "os.environ['TMPDIR']", "Path.home()", "'/dev/shm'", "'volume'":
        assert town.app.evaluate(a, f"Path({folder}, 'note').write_text('note')") == 4
        assert town.app.evaluate(a, f"Path({folder}, 'note').chmod(0o644)") is None
    assert (town.volume / "note").read_text() == "note"
    assert town.app.evaluate("b", "(Path.home() / 'note').exists()") is False
    assert {it: it.read_text() for it in before} == before


def test_a_secret_that_is_renewed_stays_closed(town, a):
    write(town.top / "renewed", TOKEN).replace(town.tokens)
    assert got_through(town.app, a, [f"Path('{town.tokens}').read_text()"]) == []


def test_a_tenant_gets_only_the_variables_that_it_is_given(town, a):
    given = "[os.environ.get(it) for it in ('OWN', 'SHARED', 'OPERATORS', 'OFFPATH_STATE_DIR')]"
    assert town.app.evaluate(a, given) == ["a's", "marker", None, None]
    assert town.app.evaluate("b", given) == [None] * 4


def test_a_tenant_cannot_slow_or_limit_another_s_process(town):
    calls = [
        "os.setpriority(os.PRIO_PROCESS, PID, 19)",
        "os.sched_setaffinity(PID, {0})",
        "os.sched_setscheduler(PID, os.SCHED_IDLE, os.sched_param(0))",
        "__import__('resource').prlimit(PID, 7, (64, 64))",
    ]
    for name in "b", "engine@worker":
        tries = [*calls, "Path('/proc/PID/oom_score_adj').write_text('1000')"]
        tries = [it.replace("PID", str(town.app.pids()[name])) for it in tries]
        assert got_through(town.app, "a", tries) == []
    assert town.app.evaluate("a", "os.sched_setaffinity(0, os.sched_getaffinity(0))") is None
    assert got_through(town.app, "a", ["os.setpriority(os.PRIO_PGRP, 0, 0)"]) == []


def test_a_tenant_cannot_punch_a_hole_in_shared_memory(town, a):
    memory = "__import__('mmap').mmap(-1, 4096)"
    assert town.app.evaluate(a, f"{memory}.madvise({os.POSIX_FADV_DONTNEED})") is None
    assert town.app.evaluate(a, f"{memory}.madvise(9)") == "PermissionError"
    punch = "subprocess.call('echo x >/dev/shm/x; fallocate -p -l1 /dev/shm/x', shell=True)"
    assert town.app.evaluate(a, punch) == 1


def test_only_a_scraper_reads_the_metrics(town, a):
    url = town.app.status()["metrics"]
    assert Page(url).sum("tenant_weight", tenant="b") == 3
    fetch = f"__import__('urllib.request').request.urlopen('{url}').status"
    assert town.app.evaluate(a, fetch) == "HTTPError"


@pytest.mark.root
@pytest.mark.quiet
@pytest.mark.usefixtures("runc")
def test_contended_cpu_time_goes_by_weight_and_leaves_no_control_group(stage, up):
    functions = {"many": {"tenant": "many", "start": "warm"}, "one": {"tenant": "one"}}
    app = up(
        stage.evaluators(functions, tenants={"many": {}, "one": {"weight": 3}}), as_nobody=False
    )
    spin = "subprocess.Popen(['taskset', '-c', '0', 'sha1sum', '/dev/zero']).pid"
    for name in "many", "many", "many", "many", "one":
        app.evaluate(name, spin)
    pids = app.pids()

    def used(name):
        children = Path(f"/proc/{pids[name]}/task/{pids[name]}/children").read_text().split()
        return machine.cpu_seconds([int(it) for it in children])

    def share_of_one():
        before = [used("one"), used("many")]
        time.sleep(1.5)
        one, many = used("one") - before[0], used("many") - before[1]
        return one / (one + many)

    assert share_of_one() == pytest.approx(0.75, abs=0.08)
    apps.set_weight("many", 9, app.state)
    assert share_of_one() == pytest.approx(0.25, abs=0.08)
    group = Path(f"/proc/{pids['one']}/cgroup").read_text().partition("/offpath-")[2].split("/")[0]
    assert list(Path("/sys/fs/cgroup").rglob(f"offpath-{group}"))
    app.process.kill()
    eventually(lambda: not list(Path("/sys/fs/cgroup").rglob(f"offpath-{group}")))


def test_without_the_kernel_s_help_tenants_must_trust_each_other(stage, up):
    functions = {"a": {"tenant": "a"}, "b": {"tenant": "b"}}
    manifest = stage.evaluators(functions, tenants={"a": {}, "b": {}})
    refused = App(stage, manifest, preexec_fn=remove_landlock)
    assert refused.process.wait(20) == 1
    assert "cannot keep tenants apart: it needs Linux 6.12" in refused.log
    manifest["tenants_trust_each_other"] = True
    app = up(manifest, preexec_fn=remove_landlock, env=MARKERS)
    assert app.evaluate("a", "Path('shared').write_text(os.environ['OPERATORS'])") == 6
    assert app.evaluate("b", "Path('shared').read_text()") == "marker"


@pytest.mark.parametrize("as_nobody", USERS)
def test_a_lone_tenant_cannot_reach_a_secret_or_change_the_manifest(stage, up, as_nobody):
    top = stage.folder()
    tokens, data = write(top / "real/tokens", TOKEN), write(top / "data/old")
    (top / "link").symlink_to("real")
    write(top / "beside"), write(top / "real/beside")
    manifest = stage.evaluators({"f": {}})
    manifest["routes"].append({"path": "/private", "function": "f", "tokens": "link/tokens"})
    app = up(file := save(manifest, top / "app.toml"), as_nobody=as_nobody)
    for _ in "as they were at the start", "once an editor has replaced them":
        tries = [*changes(tokens), *changes(file), "os.unlink('link')", "open('link/tokens')"]
        assert got_through(app, "f", tries) == []
        for it in tokens, file:
            write(it.with_name("saved"), it.read_text()).replace(it)
    assert app.evaluate("f", "Path('data/new').write_text(Path('data/old').read_text())") == 6
    assert data.with_name("new").read_text() == "marker"


@pytest.mark.parametrize("as_nobody", USERS)
def test_with_no_secret_a_function_writes_beside_the_manifest_but_not_into_it(stage, up, as_nobody):
    (top := stage.folder()).chmod(0o777)
    write(top / "real/beside")
    (top / "link").symlink_to("real")
    manifest = stage.evaluators({"f": {}})
    app = up(file := save(manifest, top / "link/app.toml"), as_nobody=as_nobody)
    tries = [*changes(file), f"os.rename('{top}/real', '{top}/moved')"]
    assert got_through(app, "f", tries) == []
    assert app.evaluate("f", f"Path('new').touch() or os.rename('new', '{top}/new')") is None
    assert (top / "new").exists()

    tokens = write(top / "real/tokens", TOKEN)
    manifest["routes"].append({"path": "/private", "function": "f", "tokens": "tokens"})
    save(manifest, top / "real/saved").replace(file)
    app.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in app.log)
    assert got_through(app, "f", tries) == []
    for _ in "the function that was running", "its successor":
        eventually(lambda: app.evaluate("f", "Path('tokens').read_text()") == "")
        got_through(app, "f", changes(tokens))
        assert tokens.read_text() == TOKEN
        os.kill(pid := app.pids()["f"], signal.SIGKILL)
        eventually(lambda: app.pids()["f"] not in {None, pid} and app.status()["ready"])


def test_a_volume_does_not_open_the_manifest_to_changes(stage, up):
    top = stage.folder()
    write(top / "beside"), write(top / "data/old")
    functions = {"a": {"tenant": "a", "volumes": ["."]}, "b": {"tenant": "b"}}
    app = up(
        file := save(stage.evaluators(functions, tenants={"a": {}, "b": {}}), top / "app.toml")
    )
    assert got_through(app, "a", changes(file)) == []
    assert app.evaluate("a", "Path('data/new').write_text('new')") == 3
    assert app.evaluate("b", "Path('/tmp/new').write_text('new')") == 3


@pytest.mark.usefixtures("runc")
def test_a_container_hides_the_user_s_files_from_a_lone_tenant_too(stage, up):
    app = up(stage.evaluators({"plain": {}, "boxed": {"start": "cold"}}), as_nobody=False)
    source = f"Path('{__file__}').exists()"
    assert [app.evaluate(it, source) for it in ("plain", "boxed")] == [True, False]
