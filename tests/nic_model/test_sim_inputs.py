"""`offpath sim` on files as people save them, good and bad."""

import gzip
import json
import re
import struct

import pytest

from harness import ROOT, offpath
from simulation import ETHERNET, Bench, ip, offpath_sim, pcap, tcp, tenant, udp


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


GOOD = '[[tenants]]\nkernel = "spin"\ntraffic = { size = 64, packets = 10 }\n'


def refusal(*arguments):
    done = offpath_sim("run", *arguments)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    return done.stderr


def test_the_examples_run_through_the_command(tmp_path):
    done = offpath("sim", ROOT / "examples/sim/rogues.toml", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^behaves +2000 +2000 +0 ", done.stdout, re.MULTILINE)
    for event in ("loops: cycle-limit", "overruns: illegal-write at 0x", "pries: host-page"):
        assert event in done.stdout
    done = offpath("sim", ROOT / "examples/sim/mixed.toml", "--json", "--seed", 0, cwd=tmp_path)
    summary = json.loads(done.stdout)
    assert summary["seed"] == 0
    assert [(it["completed"] > 0, it["stopped"]) for it in summary["tenants"]] == [(True, 0)] * 3
    assert offpath("sim").returncode == offpath("sim", tmp_path / "absent.toml").returncode == 2


def test_a_kernel_and_a_capture_need_no_scenario(bench):
    bench.kernel("nic_send(task, task->payload, task->payload_size);", "-My Echo.C")
    bench.write("-a.pcap", pcap([ETHERNET + udp(b"hello")]))
    done = offpath("sim", "--kernel=-My Echo.C", "--pcap=-a.pcap", "--dump=dump", cwd=bench.folder)
    assert "\n-My Echo " in done.stdout, done.stderr
    assert bench.dumped("egress") == b"hello"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_scenario_may_have_a_bom_crlf_and_any_case(bench, encoding):
    text = f'[nic]\nscheduler = "rr"\nfragment = "1 KiB"\n{GOOD}name = "A"\n'
    plain = offpath_sim("run", bench.write("plain.toml", text))
    saved = bench.write("SAVED.TOML", text.upper().replace("\n", "\r\n").encode(encoding))
    assert plain.returncode == 0
    assert offpath_sim("run", saved).stdout == plain.stdout.replace("\nspin", "\nSPIN")


@pytest.mark.parametrize(
    ("text", "place", "cause"),
    [
        ("", "1:1", "needs from 1 to 1024 [[tenants]]"),
        ("seed = ", "1:8", ""),
        (b"# caf\xe9\n", "1:6", "not UTF-8"),
        (GOOD + "prority = 2", "4:1", "unknown key `prority`"),
        (GOOD + "priority = 0", "4:12", "must be from 1 to 65535, not 0"),
        (GOOD + "KERNEL = 'spin'", "", "given twice"),
        (GOOD + "host_pages = [[9, 3]]", "4:14", "[first, last]"),
        (GOOD + 'name = "a\\u001b[2J"', "4:8", "control characters"),
        (GOOD + "match = { protocol = 'tcp' }", "4:9", "UDP over IPv4"),
        (GOOD + GOOD, "4:1", 'two tenants are called "spin"'),
        (GOOD + "[nic]\nscheduler = 'lottery'", "5:13", "`wlbvt`"),
        (GOOD + "[nic]\nclusters = 0", "5:12", "from 1 to 64"),
        (GOOD.replace("64", "20"), "3:20", "from 28 to 65535"),
        (GOOD.replace("64", "'big'"), "3:20", "sizes are bytes"),
        (GOOD.replace("64", "[99, 64]"), "3:20", "smaller end"),
        (GOOD.replace("10", "10, gbps = nan"), "3:45", "`gbps` must be"),
        (GOOD.replace(", packets = 10", ""), "3:11", "would never end"),
        (GOOD.replace("spin", "spun"), "2:10", "built-in kernels are aggregate"),
        (GOOD.replace("spin", "bad.toml"), "2:10", "neither a .c file nor an image"),
        (GOOD + "l1_memory = '1 MiB'", "4:13", "is refused: it asks for 1 MiB of `l1_memory`"),
        (GOOD + "packet_buffer = '1 TB'", "4:17", "and 4 MiB is left"),
        (GOOD + "l2_memory = 16", "4:13", "its code and globals take"),
        (
            f"{GOOD}l2_memory = '3 MiB'\n{GOOD}name = 'b'\nl2_memory = '2 MiB'",
            "9:13",
            "1 MiB is left",
        ),
    ],
)
def test_a_bad_scenario_gets_file_place_and_cause(bench, text, place, cause):
    file = bench.write("bad.toml", text)
    message = refusal(file)
    assert f"{file}:{place}" in message
    assert cause in message


@pytest.mark.parametrize(
    ("body", "before", "cause"),
    [
        ("oops;", "", "own.c:3:"),
        ("*(float *)task->l1 *= 3;", "", "__mulsf3"),
        ("", "void setup(const struct task *t) { *(volatile int *)8 = 1; }", "`setup` touches 0x8"),
        ("big[task->argument]++;", "volatile char big[1 << 20];", "raise its `l2_memory`"),
    ],
)
def test_a_bad_kernel_is_refused(bench, body, before, cause):
    assert cause in refusal(bench.scenario(tenant(bench.kernel(body, before=before), 64, 1)))


LINKS = {
    "ethernet": (1, ETHERNET),
    "vlan": (1, bytes(12) + b"\x81\x00\x00\x05\x08\x00"),
    "raw": (101, b""),
    "loopback": (0, b"\x02\0\0\0"),
    "cooked": (113, bytes(14) + b"\x08\x00"),
    "cooked2": (276, b"\x08\x00" + bytes(18)),
}


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("nanoseconds", [False, True])
def test_captures_of_every_kind_replay_alike(bench, order, nanoseconds):
    for link, header in LINKS.values():
        frames = [header + udp(b"x" * 22) + b"padding"] * 3
        bench.write("in.pcap", pcap(frames, order, nanoseconds, link, gap_us=7))
        report = bench.one({"kernel": "spin"}, pcap="in.pcap")
        assert (report["packets"], report["bytes"]) == (3, 150)
        assert report["last_finish"] // 1000 == 14
    assert bench.run({"kernel": "spin"}, pcap="in.pcap", pcap_timing="line-rate")["cycles"] < 100


def test_the_matching_engine_sorts_a_capture_among_tenants(bench):
    frames = [
        ETHERNET + udp(b"a", 53),
        ETHERNET + udp(b"b", 5353),
        ETHERNET + tcp(b"c", 53),
        bytes(12) + b"\x86\xdd" + udp(b"d", 53, to="2001:db8::1"),
        ETHERNET + udp(b"e", 53, to="10.0.0.2"),
        bytes(12) + b"\x08\x06" + bytes(28),
        b"runt",
        ETHERNET + udp(b"f" * 100, 53),
    ]
    bench.write("in.pcap", pcap(frames, gap_us=1, snap=80))
    echo = bench.kernel("nic_send(task, task->payload, task->payload_size);")
    rules = [
        {"protocol": "udp", "destination": "10.0.0.1", "ports": [53, 5353]},
        {"protocol": "tcp", "source_port": 1000},
        {"destination": "2001:DB8::1"},
    ]
    tenants = [{"name": str(rule), "kernel": echo, "match": rule} for rule in rules]
    summary = bench.run(*tenants, pcap="in.pcap", options=["--dump", bench.folder / "dump"])
    cut = b"f" * 38 + bytes(62)
    assert [bench.dumped("egress", it) for it in range(3)] == [b"ab" + cut, b"c", b"d"]
    assert summary["unmatched"] == 3


@pytest.mark.parametrize("to", ["10.0.0.1", "2001:db8::1"])
def test_a_segment_that_the_nic_was_to_cut_has_its_length_on_the_wire(bench, to):
    packet, at = bytearray(tcp(b"x" * 9000, 80, to=to)), 4 if ":" in to else 2
    packet[at : at + 2] = bytes(2)
    bench.write("in.pcap", pcap([bytes(packet)], link=101, snap=200))
    report = bench.one({"kernel": "spin", "match": {"ports": [80]}}, pcap="in.pcap")
    assert report["bytes"] == len(packet)


def test_ports_are_found_behind_ipv6_s_extension_headers(bench):
    options = bytes([17, 0]) + bytes(6)
    bench.write("in.pcap", pcap([ip(options + udp(b"a", 53)[20:], 60, "2001:db8::1")], link=101))
    assert bench.one({"kernel": "spin", "match": {"ports": [53]}}, pcap="in.pcap")["packets"] == 1


TRACE = "2 3 512\nclient 192.168.0.0 64 0\nclient 192.168.0.1 512 1\nclient 192.168.0.0 128 1\n"


@pytest.mark.parametrize("saved", [TRACE.encode(), TRACE.replace("\n", " \r\n").encode("utf-16")])
def test_the_authors_traces_replay(bench, saved):
    bench.write("in.trace", saved)
    rules = {str(it): {"destination": f"192.168.0.{it}"} for it in range(2)}
    tenants = [{"name": name, "kernel": "spin", "match": rule} for name, rule in rules.items()]
    assert [it["bytes"] for it in bench.run(*tenants, pcap="in.trace")["tenants"]] == [192, 512]


WHOLE = pcap([ETHERNET + udp(b"x")] * 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not a pcap file, nor a text trace"),
        (b"\x0a\x0d\x0d\x0a" + bytes(40), "this is pcapng; convert it with `editcap"),
        (gzip.compress(WHOLE, mtime=0), "gunzip"),
        (WHOLE[:10], "ends inside its header"),
        (WHOLE[:-1], "packet 2 at byte 83: the file ends inside it"),
        (WHOLE + b"\0", "packet 3 at byte 142: the file ends inside it"),
        (WHOLE + struct.pack("<4I", 0, 0, 2**31, 2**31), "packet 3 at byte 142: the file ends"),
        (WHOLE + struct.pack("<4I", 0, 0, 0, 2**31), "packet 3 at byte 142: it claims"),
        (WHOLE + struct.pack("<4I", 2**32 - 1, 0, 0, 0), "over a day after the first"),
        (TRACE.replace(" 3 ", " 4 ").encode(), "says 4 packets, and it has 3"),
        (TRACE.replace(" 64 ", " 6 ").encode(), "line 2: a size is from 28"),
        (pcap([], link=105), "link type 105"),
    ],
)
def test_a_bad_capture_gets_file_place_and_cause(bench, content, cause):
    file = bench.write("bad.pcap", content)
    message = refusal(bench.scenario({"kernel": "spin"}), "--pcap", file)
    assert message.startswith(f"offpath: {file}: ")
    assert cause in message


def test_files_in_the_wrong_place_are_refused_and_kept(bench):
    capture, file = bench.write("in.pcap", WHOLE), bench.write("good.toml", GOOD)
    assert "give it with --pcap" in refusal(capture)
    assert "is also an input" in refusal(file, "--pcap", capture, "--trace", capture)
    assert capture.read_bytes() == WHOLE
    assert "cannot be written" in refusal(file, "--trace", bench.folder / "absent/trace.json")
    full = offpath_sim("run", file, "--trace", "/dev/full")
    assert (full.returncode, "No space left" in full.stderr) == (1, True)


def test_the_trace_has_every_kernel_run_and_names_stay_text(bench):
    name, file = '"},{"ph":"X" \\ <b>ü</b> {0}', bench.folder / "trace.json"
    rogue = tenant(bench.kernel("__builtin_trap();"), 64, 2)
    summary = bench.run(tenant("io-read", 600, 100, name=name), rogue, options=["--trace", file])
    events, report = json.loads(file.read_text())["traceEvents"], summary["tenants"][0]
    tracks = {it["tid"]: it["args"]["name"] for it in events if it["name"] == "thread_name"}
    slices = [it for it in events if it["ph"] == "X" and it["name"] == name]
    runs = [it for it in slices if "PU" in tracks[it["tid"]]]
    assert sorted(it["args"]["packet"] for it in runs) == list(range(100))
    assert 10 * sum(it["dur"] for it in runs) == pytest.approx(report["service"]["mean"])
    sent = sum(it["args"]["bytes"] for it in slices if tracks[it["tid"]] == "egress")
    assert sent == report["egress_bytes"] > 0
    assert {it["name"] for it in events if it["ph"] == "C"} == {name, "own"}
    assert [it["name"] for it in events if it["ph"] == "i"] == ["illegal-instruction"] * 2
