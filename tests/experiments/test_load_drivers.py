"""Both HTTP load drivers, against a server whose latencies are known.

A busy machine only adds to a latency, so the bounds are tight below and loose above.
"""

import socket

import pytest

from offpath.base.errors import OffpathError
from offpath.lab import open_loop, sockets, wrk
from offpath.targets import Local
from offpath_experiments.heteropod import workloads
from scripted_server import NEVER, answering, empty

OK = empty(200)
CHUNKED = b"HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n\r\n"
LONG = 1 << 20


@pytest.fixture
def target(tmp_path):
    with Local(tmp_path) as target:
        yield target


DRIVERS = {
    "wrk": lambda target, service: wrk.load(target, service, "/", 1, 3, may_redirect=False),
    "open loop": lambda target, service: open_loop.load(target, service, "/", 20, 1).as_sample(),
}


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_reply_that_takes_seconds_counts_in_full(target, driver):
    with answering([(0.02, OK)] * 3 + [(2.2, OK)]) as service:
        sample = DRIVERS[driver](target, service)
    assert sample["errors"] == 0
    assert 20 <= sample["p50_ms"] < 300
    assert 2200 <= sample["p99_ms"] < 2800
    # The true mean is 565 ms. wrk stops within the second slow reply, and knows only its age.
    assert (350 if driver == "wrk" else 564) <= sample["latency_ms"] < 900


def test_wrk_counts_no_request_that_it_did_not_send(target):
    """Its own correction would add about as many again, spread from 15 ms up to 400."""
    with answering([(0.4, OK)] + [(0.001, OK)] * 29) as service:
        sample = wrk.load(target, service, "/", 1, 1.5)
    assert sample["latency_ms"] == pytest.approx(1000 / sample["rps"], rel=0.1)
    assert sample["p99_ms"] >= 400


def test_wrk_counts_requests_that_are_still_open_with_their_age(target):
    with answering([(0, OK)] * 6 + [(NEVER, b"")] * 2) as service:
        sample = wrk.load(target, service, "/", 2, 1)
    assert sample["p50_ms"] < 300
    assert 600 < sample["p99_ms"] <= 1000 * sample["seconds"]
    assert sample["latency_ms"] == pytest.approx(1000 * sample["seconds"] / 4, rel=0.1)


def test_every_request_after_the_warm_up_is_in_the_histogram(target):
    seen = []
    with answering([(0, OK)] * 8 + [(0, empty(503)), (1.5, OK)], seen) as service:
        report = open_loop.load(target, service, "/", 100, 0.5, warm_up=0.2)
    assert (len(seen), report.offered, sum(report.statuses.values())) == (70, 50, 50)
    assert sum(count for _, count in report.histogram) == 50
    assert sum(count for _, count in report.error_histogram) == report.statuses["503"]
    assert sum(count for ms, count in report.histogram if ms >= 1500) in {4, 5, 6}
    assert report.as_sample()["errors"] == report.statuses["503"]
    assert report.completed["200"] < 60


@pytest.mark.parametrize("delay", [0, NEVER], ids=["closed", "silent"])
def test_a_request_with_no_answer_is_the_slowest(target, delay):
    with answering([(0, OK)] * 9 + [(delay, b"")]) as service:
        report = open_loop.load(target, service, "/", 100, 0.2, patience=1)
    assert (report.statuses, report.unanswered, report.lost) == ({"200": 18}, 2, 2)
    assert report.p99_ms == report.max_ms >= 1200
    assert report.as_sample()["errors"] == 2


def test_a_server_that_accepts_nothing_does_not_hold_up_the_schedule(target):
    """Once the backlog is full, a blocking connect would take a second or more."""
    with socket.create_server(("127.0.0.1", 0), backlog=1) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        report = open_loop.load(target, address, "/", 100, 0.5, patience=0.5)
    assert report.offered == report.unanswered == report.connections == 50
    assert report.late_max_ms < 500
    with pytest.raises(OffpathError, match="none of 50 requests succeeded: no response came"):
        report.as_sample()
    with pytest.raises(OffpathError, match=f"cannot connect to {address}"):
        open_loop.load(target, address, "/", 100, 0.5)


def test_a_generator_that_falls_behind_says_so_and_counts_the_wait(target):
    """With this few descriptors it has one connection, so the tenth request waits for nine."""
    with answering([(0.1, OK)]) as service:
        report = open_loop.load(target, service, "/", 100, 0.1, prefix=["prlimit", "--nofile=17"])
    assert (report.statuses, report.connections) == ({"200": 10}, 1)
    assert report.sent <= 1
    assert report.max_ms - 99 >= report.late_max_ms >= 810


@pytest.mark.parametrize(
    ("method", "response", "status", "connections"),
    [
        ("GET", b"HTTP/1.1 200 X\r\nContent-Length: %d\r\n\r\n%s" % (LONG, bytes(LONG)), 200, 1),
        ("GET", CHUNKED + b"%x\r\n%s\r\n0\r\n\r\n" % (LONG, bytes(LONG)), 200, 1),
        ("GET", b"HTTP/1.0 200 X\r\n\r\n" + bytes(LONG), 200, 3),
        ("GET", b"HTTP/1.1 103 X\r\n\r\nHTTP/1.1 304 X\r\nContent-Length: 5\r\n\r\n", 304, 1),
        ("HEAD", CHUNKED, 200, 1),
    ],
    ids=["length", "chunks", "close", "interim", "head"],
)
def test_a_response_ends_as_its_head_says(target, method, response, status, connections):
    with answering([(0, response)]) as service:
        report = open_loop.load(target, service, trace=[0, 0.4, 0.8], method=method)
    assert (report.statuses, report.connections) == ({str(status): 3}, connections)


def test_the_request_is_the_one_that_was_asked_for(target):
    seen, body, headers = [], "é\r\n" * LONG, {"host": "shop", "Cookie": "a=b: c"}
    with answering([(0, OK)], seen) as service:
        open_loop.load(target, service, "/a?b", 1, 0.1, method="put", headers=headers, body=body)
    sent = [*headers.items(), ("Content-Length", str(4 * LONG))]
    assert [it[1:] for it in seen] == [("PUT /a?b HTTP/1.1", sent, body.encode())]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "GET / HTTP/1.1"}, "a method is one word"),
        ({"path": "/a b"}, "percent-encoded"),
        ({"headers": {"A": "b\r\nC: d"}}, "cannot have a line break"),
        ({"headers": {"A b": "c"}}, "its name is one word"),
        ({"headers": {"content-length": "3"}}, "leave this header out"),
        ({"headers": {"Host": "a", "host": "b"}}, "only one Host"),
        ({"rate": float("nan")}, "a rate is a number above 0"),
        ({"seconds": 0}, "must be more than 0"),
        ({"trace": [0]}, "cannot be used with"),
        ({"rate": None, "trace": [0.2, 0.1]}, "line 2, .* it is earlier"),
        ({"rate": None, "trace": [5]}, "no time of the trace"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_sent(target, options, cause):
    seen = []
    with answering([(0, OK)], seen) as service, pytest.raises(OffpathError, match=cause):
        open_loop.load(target, service, **{"rate": 10, "seconds": 1} | options)
    assert not seen


def test_a_trace_gives_the_times_and_may_not_be_huge(target, tmp_path):
    seen, huge = [], tmp_path / "huge"
    with huge.open("wb") as file:
        file.truncate((64 << 20) + 1)
    with answering([(0, OK)], seen) as service:
        report = open_loop.load(target, service, trace=[0, 0, 0, 1, 1], warm_up=0.5)
        with pytest.raises(OffpathError, match="larger than the limit of 64 MiB"):
            target.run(["offpath-load", "open-loop", service.address, f"--trace={huge}"])
    assert (report.offered, report.seconds) == (2, pytest.approx(0.5))
    assert [it[0] - seen[0][0] > 0.5 for it in seen] == [False] * 3 + [True] * 2


def test_poisson_arrivals_follow_their_seed(target):
    with answering([(0, OK)]) as service:
        offered = [
            open_loop.load(target, service, "/", 500, 0.2, arrivals="poisson", seed=it).offered
            for it in (1, 1, 2)
        ]
    assert offered[0] == offered[1] != offered[2]
    assert all(60 < it < 140 for it in offered)


def test_the_generator_takes_hetero_socket_s_fast_path(target):
    broker, address = sockets.Broker(target, "broker"), target.reserve_address()
    target.write("page", "x" * 10_000)
    # It answers at once, so one connection takes enough requests to move.
    server = [*workloads.command(target, "origin.py"), address.split(":")[1]]
    target.start("server", [*broker.prefix, *server], address)
    with broker.carrying(at_least=50 * 10_000):
        report = open_loop.load(target, address, "/page", 200, 2, prefix=broker.prefix)
    assert report.statuses == {"200": 400}
