"""The NIC model against closed forms, and what it promises each tenant."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from offpath import installation
from offpath.results.samples import jain
from simulation import ETHERNET, Bench, offpath_sim, pcap, tenant, udp, words


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_a_seed_fixes_every_byte(bench):
    sizes = {"median": 300, "sigma": 1.0, "range": [64, 4096]}
    file = bench.scenario(*(tenant(it, sizes, 300) for it in ("histogram", "io-read", "filter")))

    def everything(seed):
        out = bench.folder / "out"
        done = offpath_sim(
            "run", file, "--json", "--seed", seed, "--dump", out, "--trace", out / "t"
        )
        return [json.loads(done.stdout)["tenants"], done.stdout] + [
            it.read_bytes() for it in sorted(out.iterdir())
        ]

    first = everything(7)
    assert first == everything(7)
    assert first[0] != everything(8)[0]


@pytest.mark.parametrize(("size", "gbps"), [(65, 400), (1500, 400), (4096, 100)])
def test_packets_arrive_at_the_link_s_rate(bench, size, gbps):
    report = bench.one(tenant("spin", size), cycles=20_000, nic={"link_gbps": gbps, "clusters": 8})
    assert report["packets"] == pytest.approx(20_000 * gbps / 8 / size, abs=2)


def test_egress_is_bound_by_the_link_and_fragments_by_their_handshakes(bench):
    reader = tenant("io-read", 44, traffic={"read_size": 4096})
    whole = bench.one(reader, cycles=200_000, nic={"fragmentation": "none"})
    assert whole["egress_bytes"] == pytest.approx(200_000 * 400 / 8, rel=0.01)
    for way in ("software", "hardware"):
        nic = {"fragmentation": way, "fragment": 128}
        report = bench.one(tenant("transfer", 4096), cycles=200_000, nic=nic)
        assert report["egress_bytes"] == pytest.approx(200_000 * 128 / (1 + 2), rel=0.01)


def test_cost_comes_from_instructions(bench):
    short, long = (bench.one(tenant("spin", 64, 1, argument=loops)) for loops in (10, 1010))
    # Each time round is an addition and a taken branch.
    assert long["instructions"] - short["instructions"] == 2 * 1000
    assert long["service"]["mean"] - short["service"]["mean"] == (1 + 3) * 1000
    # The launch, a miss in the instruction cache and a return.
    assert bench.one(tenant(bench.kernel(""), 64, 1))["service"]["mean"] == 8 + 15 + 2


@pytest.mark.parametrize("loops", [60, 68, 80, 160])
def test_the_nic_keeps_up_exactly_within_the_packet_budget(bench, loops):
    budget, line_rate = 32 * 512 * 8 / 400, 400_000 / 8 / 512
    report = bench.one(tenant("spin", 512, argument=loops), cycles=300_000)
    service = report["service"]["mean"]
    assert report["mpps"] == pytest.approx(line_rate * min(1, budget / service), rel=0.01)
    assert (report["mean_wait"] < 50) == (service < budget) == (loops < 80)


def test_littles_law_holds_for_queues_and_pus(bench):
    summary = bench.run(tenant("reduce", [64, 2000], 2000), tenant("io-write", [64, 512], 5000))
    for report in summary["tenants"]:
        rate = report["packets"] / summary["cycles"]
        assert report["mean_queue"] == pytest.approx(rate * report["mean_wait"]) != 0
        assert report["mean_pus"] == pytest.approx(rate * report["service"]["mean"])


def test_a_full_queue_pauses_its_sender_alone_and_loses_nothing(bench):
    slow = tenant("spin", 1000, 1000, argument=1000, packet_buffer="20 KB", ecn_threshold=5000)
    slow, other = bench.run(slow, tenant("io-write", 1000, 1000, {"gbps": 100}))["tenants"]
    # Beside its buffer, one that has been picked, and one ahead in each cluster.
    assert (slow["completed"], slow["longest_queue"]) == (1000, 20 + 1 + 4)
    assert slow["pauses"] > 0
    assert 900 < slow["ecn_marked"] < 1000
    assert (other["completed"], other["pauses"], other["ecn_marked"]) == (1000, 0, 0)
    assert other["last_finish"] == pytest.approx(1000 * 8000 / 100, rel=0.05)


def test_a_starved_tenant_is_named(bench):
    hog = tenant("spin", name="hog", argument=100, priority=60_000)
    file = bench.scenario(
        hog, tenant("spin", name="meek"), cycles=200_000, nic={"scheduler": "wrr"}
    )
    said = offpath_sim("run", file).stdout
    assert ("meek is starved" in said, "hog is starved" in said) == (True, False)


def test_kernels_see_ecn_marks_only_on_packets_that_allow_them(bench):
    count = "nic_atomic_add((uint32_t *)task->l2 + (((uint8_t *)task->packet)[1] & 3), 1);"
    bench.write("in.pcap", pcap([ETHERNET + udp(bytes(36), ecn=it) for it in [0, 2] * 100]))
    own = {"kernel": bench.kernel(count), "ecn_threshold": 1000}
    nic, options = {"clusters": 1, "pus_per_cluster": 1}, ["--dump", bench.folder / "dump"]
    marked = bench.one(own, pcap="in.pcap", nic=nic, options=options)["ecn_marked"]
    assert 80 < marked < 100
    assert words(bench.dumped("l2"))[:4] == [100, 0, 100 - marked, marked]


def test_priorities_divide_pus_among_128_tenants(bench):
    tenants = [
        tenant("spin", name=str(it), argument=100 + 3 * it, priority=1 + it % 3, packet_buffer=640)
        for it in range(128)
    ]
    reports = bench.run(*tenants, cycles=1_000_000)["tenants"]
    assert jain([it["mean_pus"] / (1 + index % 3) for index, it in enumerate(reports)]) > 0.99
    assert sum(it["mean_pus"] for it in reports) > 31.9


@pytest.mark.parametrize("policy", ["wrr", "dwrr"])
@pytest.mark.parametrize(
    ("knob", "kind", "column"),
    [("egress_priority", 0, "egress_bytes"), ("dma_priority", 1, "host_write_bytes")],
)
def test_priorities_divide_io(bench, policy, knob, kind, column):
    tenants = [
        tenant("transfer", 4096, name=str(it), argument=kind, packet_buffer=40960, **{knob: it})
        for it in (3, 1)
    ]
    nic = {"fragment": 64, "io_scheduler": policy}
    more, less = bench.run(*tenants, cycles=300_000, nic=nic)["tenants"]
    assert more[column] / less[column] == pytest.approx(3, rel=0.03)


ROGUES = {
    'for (;;) __asm__ volatile("");': "cycle-limit",
    "for (;;) nic_send(task, task->packet, 64);": "cycle-limit",
    "((char *)task->l1)[task->l1_size] = 1;": "illegal-write",
    "((volatile char *)task->l2)[task->l2_size];": "illegal-read",
    "((volatile char *)task->packet)[task->packet_size];": "illegal-read",
    "*(volatile int *)kernel = 0;": "illegal-write",
    "volatile char deep[20000]; deep[task->argument] = 1;": "illegal-write",
    "((void (*)(void))task->packet)();": "illegal-jump",
    "__builtin_trap();": "illegal-instruction",
    "nic_host_write(task, task->host + task->host_size - 1, task->packet, 2);": "host-page",
    "nic_host_read(task, task->packet, task->host - 1, 2);": "host-page",
    "nic_host_read(task, task->l1, task->host, task->l1_size + 1);": "illegal-write",
    "nic_send(task, task->packet, -2);": "illegal-read",
}


@pytest.mark.parametrize(("body", "kind"), ROGUES.items())
def test_a_rogue_kernel_is_stopped_and_reported_while_others_go_on(bench, body, kind):
    limits = {"cycle_limit": 2000, "event_queue": 5, "host_pages": [[4, 7]]}
    rogue = tenant(bench.kernel(body), 64, 40, **limits)
    rogue, other = bench.run(rogue, tenant("io-write", 256, 500))["tenants"]
    assert (rogue["completed"], rogue["stopped"], rogue["events_lost"]) == (0, 40, 35)
    assert [event["kind"] for event in rogue["events"]] == [kind] * 5
    assert all(event["delivered"] > event["raised"] for event in rogue["events"])
    assert rogue["service"]["percentiles"][100] < 2000 + 1000
    assert (other["completed"], other["events"]) == (500, [])


def test_a_transfer_that_is_not_waited_for_keeps_the_packet_s_slot_and_not_the_pu(bench):
    flood = tenant(bench.kernel("nic_host_write(task, 0, task->l1, 4096);"))
    report = bench.one(flood, cycles=100_000, nic={"fragmentation": "none"})
    assert report["service"]["percentiles"][50] < 50
    assert report["mpps"] == pytest.approx(1000 / (1 + 64), rel=0.03)


def test_an_event_overtakes_every_waiting_transfer(bench):
    flood = tenant(bench.kernel("nic_host_write(task, 0, task->l1, 4096); nic_wait();", "flood.c"))
    rogue = tenant(bench.kernel("__builtin_trap();"), 64, 10, {"start": 5000, "gbps": 1})
    nic = {"fragmentation": "none", "io_scheduler": "clusters"}
    flood, rogue = bench.run(flood, rogue, cycles=30_000, nic=nic)["tenants"]
    assert flood["service"]["percentiles"][50] > 2000
    delays = [event["delivered"] - event["raised"] for event in rogue["events"]]
    # The transfer under way, its own, and the way to the host.
    assert len(delays) == 10
    assert max(delays) <= (1 + 64) + (1 + 1) + 17


def test_a_kernel_finds_nothing_of_the_last_one_s_on_its_stack(bench):
    frame = "volatile uint32_t frame[512]; for (int i = 0; i < 512; i++)"
    writer = bench.kernel(f"{frame} frame[i] = 1;", "writer.c")
    reader = bench.kernel(f"{frame} if (frame[i]) __builtin_trap();", "reader.c")
    summary = bench.run(tenant(writer, 64, 200), tenant(reader, 64, 200))
    assert [report["completed"] for report in summary["tenants"]] == [200, 200]


@pytest.mark.quiet
def test_memory_stays_level_and_time_grows_with_the_packets(bench):
    def cost(packets):
        file = bench.scenario(*(tenant(it, 64, packets) for it in ("aggregate", "io-write")))
        command = [installation.binaries() / "offpath-sim", "run", file, "--trace", os.devnull]
        # A child's own peak would start at that of this process, from which it is forked.
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            peak, done = 0, 0
            while not done:
                with Path(f"/proc/{process.pid}/status").open() as status:
                    peaks = [int(it.split()[1]) for it in status if it.startswith("VmHWM")]
                peak = peaks[0] if peaks else peak
                time.sleep(0.005)
                done, code, usage = os.wait4(process.pid, os.WNOHANG)
        assert code == 0
        return peak, usage.ru_utime

    (small_kib, short), (large_kib, long) = cost(100_000), cost(800_000)
    assert 0 < large_kib < small_kib + 2048
    assert long < 3 * 8 * short
