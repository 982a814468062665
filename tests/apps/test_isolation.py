import json

import pytest

from harness import offpath, remove_landlock

MEMORY = [
    "/proc/PID/fd",
    "/proc/PID/mem",
    "/proc/PID/environ",
    "ptrace",
    "process_vm_readv",
    "pidfd_getfd",
]


def two_tenants(stage, **allow):
    functions = {"intruder": {"tenant": "one"}, "victim": {"tenant": "two"}}
    return stage.probes(functions, tenants={"one": {}, "two": allow})


def survey(app):
    pids = {**app.pids(), "supervisor": app.process.pid}
    del pids["intruder"]
    found = app.json("/intruder/intrude", pids)
    assert found.pop("own child") == [*MEMORY, "signal"]
    assert set(found) == {"victim", "agent@worker", "engine@worker", "gateway", "supervisor"}
    return found


@pytest.mark.parametrize("as_nobody", [True, False])
def test_a_function_cannot_reach_any_other_process(stage, up, as_nobody):
    for name, routes in survey(up(two_tenants(stage), as_nobody=as_nobody)).items():
        assert routes == [], name


def test_without_landlock_processes_hide_their_own_memory(stage, up):
    manifest = two_tenants(stage) | {"tenants_trust_each_other": True}
    for name, routes in survey(up(manifest, preexec_fn=remove_landlock)).items():
        assert routes == ["signal"], name


def test_doctor_says_where_the_kernel_cannot_enforce_isolation():
    def checks(**options):
        report = json.loads(offpath("doctor", "--json", **options).stdout)
        return {check["name"]: check for check in report["checks"]}

    assert checks()["memory isolation"]["ok"]
    weak = checks(preexec_fn=remove_landlock)
    for name in ("memory isolation", "signal isolation", "tenant isolation"):
        assert not weak[name]["ok"]
        assert "cannot enforce" in weak[name]["detail"]
        assert "Landlock" in weak[name]["cure"]


@pytest.mark.parametrize(("allow", "outcome"), [([], "DENIED"), (["one"], "hello")])
def test_a_tenant_is_called_only_if_it_allows_it(stage, up, allow, outcome):
    app = up(two_tenants(stage, allow=allow))
    assert app.json("/intruder/call", [["victim", ";hello"]]) == [outcome]
    app.assert_idle()


def test_a_tenant_that_hoards_its_pool_stops_only_itself(stage, up):
    app = up(two_tenants(stage))
    assert app.request("/intruder/hoard").status == 503
    assert app.request("/victim/echo", "fine").body == b"fine"
    app.request("/intruder/release")
    assert app.request("/intruder/echo", "again").body == b"again"
    app.assert_idle()
