"""What idle connections cost, and how TLS and rate limits fare with several workers."""

import resource
import socket
import struct
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from harness import eventually
from metrics import Page
from offpath import apps
from offpath.lab.overload import private_kib

MOST = 10_000
#: Of a connection's 16 KiB, the kernel takes about 4 for the socket and its place in epoll.
ALLOWANCE = 12 << 10


def echo(gateway, **route):
    return {
        "gateway": gateway,
        "functions": {"echo": {"command": ["offpath-echo"]}},
        "routes": [{"path": "/", "function": "echo", **route}],
    }


def scrape(app):
    return Page(app.status()["metrics"])


def ask(connection, body=b"hello"):
    connection.request("POST", "/", body)
    response = connection.getresponse()
    assert response.read() == body or response.status != 200
    return response


@pytest.fixture
def many_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, [max(limits[1], MOST + 1000)] * 2)
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.root
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("many_files")
@pytest.mark.parametrize(
    ("kind", "count"),
    [("plain", MOST), ("tls", MOST // 10), pytest.param("tls", MOST, marks=pytest.mark.full)],
)
def test_an_idle_connection_costs_little(stage, up, kind, count):
    app = up(echo({"idle_timeout": "10m"} | ({"tls": stage.tls()} if kind == "tls" else {})))
    # Longer than a TLS record, so that a buffer which grew for it and stayed would show.
    body = bytes(20_000)
    before = private_kib([app.pids()["gateway"]])
    with ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(closing(app.connect()))
            connection.connect()
            # Closing then leaves no port in TIME_WAIT.
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            assert ask(connection, body).status == 200
        assert scrape(app).sum("http_connections") == count
        each = 1024 * (private_kib([app.pids()["gateway"]]) - before) / count
        print(f"{kind}: {each:.0f} bytes a connection")
        assert each <= ALLOWANCE
        app.assert_idle()
    eventually(lambda: scrape(app).sum("http_connections") == 0)


def on_two_workers(app, stack):
    """Connections, of which each worker has at least one."""
    connections = []

    def one_more():
        connections.append(stack.enter_context(closing(app.connect())))
        connections[-1].request("GET", "/nowhere")
        connections[-1].getresponse().read()
        return all(scrape(app).sum("http_connections", worker=it) for it in "12")

    eventually(one_more)
    return connections


def test_workers_share_one_rate_limit(up):
    app = up(echo({"workers": {"min": 2}}, rate_limit={"requests": 40, "per": "24h"}))
    with ExitStack() as stack:
        connections = on_two_workers(app, stack)
        statuses = Counter(ask(it).status for _ in range(50) for it in connections)
    assert (set(statuses), statuses[200]) == ({200, 429}, 40)


def test_a_retiring_worker_answers_its_tls_clients_and_asks_them_to_close(stage, up):
    workers = {"min": 2, "max": 2, "period": "100ms", "add_above": 100, "retire_below": 50}
    gateway = {"tls": stage.tls(), "workers": workers}
    app = up(echo(gateway))
    with ExitStack() as stack:
        connections = on_two_workers(app, stack)
        app.write(echo(gateway | {"workers": workers | {"min": 1}}))
        apps.reload(app.state)
        eventually(lambda: app.status()["gateway"]["retiring"])
        responses = []

        def has_retired():
            responses.extend(map(ask, connections))
            return not app.status()["gateway"]["retiring"]

        eventually(has_retired)
    assert {response.status for response in responses} == {200}
    assert any(response.will_close for response in responses)
