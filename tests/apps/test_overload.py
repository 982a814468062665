"""A function that is offered ten times what it can serve, by an open-loop client."""

import pytest

from harness import eventually
from offpath.lab import overload
from offpath.targets import Local

#: A quarter of the benchmark's rates, and a function that waits: a busy machine keeps up with that.
CAPACITY, OFFERED = 500, 5000


@pytest.fixture
def target(tmp_path):
    with Local(tmp_path) as target:
        yield target


@pytest.mark.quiet
@pytest.mark.parametrize(
    ("deadline", "gateway"),
    [
        ("5s", {}),
        # A full pool takes longer than this to serve, so every request could end too late.
        ("300ms", {}),
        ("300ms", {"node": "worker", "workers": {"min": 2}}),
    ],
    ids=["pool", "deadline", "two workers"],
)
def test_the_function_stays_busy_the_rest_is_shed_and_memory_is_flat(target, deadline, gateway):
    app = overload.app(CAPACITY, computes=False, deadline=deadline)
    service = target.deploy("slow", {**app, "gateway": gateway, "tenants": {"a": {"buffers": 512}}})

    def offer(seconds, warm_up):
        report = overload.offer(target, service, OFFERED, seconds, warm_up)
        return report, overload.private_kib(service.pids["gateway"])

    # The function takes a second to work off the first pool of requests. Then the limits settle.
    (_, first), (report, last) = offer(1.5, 0), offer(2, 2.5)
    assert report.lost == 0
    assert report.sent > 5 * CAPACITY * report.seconds
    assert report.rate(200) > 0.8 * CAPACITY, report
    assert report.shed > 0.95, report
    # Keeping 100 bytes of each request would show.
    assert last - first < 1024
    eventually(lambda: target.fetch(service.url + overload.PATH).status == 200)
