"""What the kernels compute on the RISC-V core, against references in Python."""

import random
import struct

import pytest

from simulation import Bench, words


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


MASK = 2**32 - 1
HOST = bytes(address % 251 for address in range(1 << 20))


@pytest.fixture
def payloads():
    chance = random.Random(1)
    return [b"", *(chance.randbytes(chance.randrange(1, 1400)) for _ in range(200))]


def summed_over_clusters(bench):
    l1 = words(bench.dumped("l1"))
    return [sum(l1[index::1024]) & MASK for index in range(1024)]


def test_aggregate(bench, payloads):
    bench.replay({"kernel": "aggregate"}, payloads)
    assert words(bench.dumped("l2"))[0] == sum(sum(words(it)) for it in payloads) & MASK


def test_reduce(bench, payloads):
    bench.replay({"kernel": "reduce"}, payloads)
    expected = [0] * 1024
    for payload in payloads:
        for index, word in enumerate(words(payload)):
            expected[index] = (expected[index] + word) & MASK
    assert summed_over_clusters(bench) == expected


def test_histogram(bench, payloads):
    bench.replay({"kernel": "histogram"}, payloads)
    expected = [0] * 1024
    for word in (word for payload in payloads for word in words(payload)):
        expected[word % 1024] += 1
    assert summed_over_clusters(bench) == expected


def test_filter(bench, payloads):
    # On one PU, packets that share a slot write it in their order.
    bench.replay({"kernel": "filter"}, payloads, nic={"clusters": 1, "pus_per_cluster": 1})
    expected = bytearray(HOST)
    for payload in payloads:
        fnv = 2166136261
        for byte in payload[:32]:
            fnv = (fnv ^ byte) * 16777619 & MASK
        start = fnv % 64 * 16384
        expected[start : start + len(payload)] = payload
    assert bench.dumped("host") == expected


@pytest.mark.parametrize("way", ["none", "software", "hardware"])
def test_io_write(bench, payloads, way):
    expected, requests = bytearray(HOST), [b"short"]
    for index, payload in enumerate(payloads):
        expected[1501 * index : 1501 * index + len(payload)] = payload
        requests.append(struct.pack("<QQ", 1501 * index, len(payload)) + payload)
    nic = {"fragmentation": way, "fragment": 100}
    report = bench.replay({"kernel": "io-write"}, requests, nic=nic)
    assert bench.dumped("host") == expected
    assert report["host_write_bytes"] == sum(map(len, payloads))


@pytest.mark.parametrize("way", ["none", "software", "hardware"])
def test_io_read(bench, way):
    ranges = [(0, 1), (4090, 10), (77, 0), (12345, 20000), (len(HOST) - 64, 64)]
    nic = {"fragmentation": way, "fragment": 100, "clusters": 1, "pus_per_cluster": 1}
    bench.replay({"kernel": "io-read"}, [struct.pack("<QQ", *it) for it in ranges], nic=nic)
    assert bench.dumped("egress") == b"".join(HOST[at : at + size] for at, size in ranges)


def signed(value, bits=32):
    return (value & (1 << bits) - 1) - (value & 1 << bits - 1) * 2


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else -1


#: Each leaves its result in %0, from a in %1 and b in %2, or from a word at %3 that holds a.
INSTRUCTIONS = {
    **{
        f"{name} %0, %1, %2": rule
        for name, rule in {
            "add": lambda a, b: a + b,
            "sub": lambda a, b: a - b,
            "and": lambda a, b: a & b,
            "or": lambda a, b: a | b,
            "xor": lambda a, b: a ^ b,
            "sll": lambda a, b: a << b % 32,
            "srl": lambda a, b: a >> b % 32,
            "sra": lambda a, b: signed(a) >> b % 32,
            "slt": lambda a, b: signed(a) < signed(b),
            "sltu": lambda a, b: a < b,
            "mul": lambda a, b: a * b,
            "mulh": lambda a, b: signed(a) * signed(b) >> 32,
            "mulhsu": lambda a, b: signed(a) * b >> 32,
            "mulhu": lambda a, b: a * b >> 32,
            "div": lambda a, b: quotient(signed(a), signed(b)),
            "divu": quotient,
            "rem": lambda a, b: a - b * quotient(signed(a), signed(b)),
            "remu": lambda a, b: a - b * quotient(a, b),
        }.items()
    },
    **{
        f"li %0, 1; {name} %1, %2, 1f; li %0, 0; 1:": rule
        for name, rule in {
            "beq": lambda a, b: a == b,
            "bne": lambda a, b: a != b,
            "blt": lambda a, b: signed(a) < signed(b),
            "bge": lambda a, b: signed(a) >= signed(b),
            "bltu": lambda a, b: a < b,
            "bgeu": lambda a, b: a >= b,
        }.items()
    },
    **{
        f"amo{name}.w zero, %2, (%3); lw %0, (%3)": rule
        for name, rule in {
            "swap": lambda a, b: b,
            "add": lambda a, b: a + b,
            "and": lambda a, b: a & b,
            "or": lambda a, b: a | b,
            "xor": lambda a, b: a ^ b,
            "min": lambda a, b: min(signed(a), signed(b)),
            "max": lambda a, b: max(signed(a), signed(b)),
            "minu": min,
            "maxu": max,
        }.items()
    },
    "amoadd.w %0, %2, (%3)": lambda a, b: a,
    "addi %0, %1, -2048": lambda a, b: a - 2048,
    "andi %0, %1, -3": lambda a, b: a & -3,
    "ori %0, %1, 1024": lambda a, b: a | 1024,
    "xori %0, %1, -1": lambda a, b: ~a,
    "slti %0, %1, -1": lambda a, b: signed(a) < -1,
    "sltiu %0, %1, -1": lambda a, b: a < MASK,
    "slli %0, %1, 31": lambda a, b: a << 31,
    "srli %0, %1, 7": lambda a, b: a >> 7,
    "srai %0, %1, 7": lambda a, b: signed(a) >> 7,
    "lui %0, 0xfedcb": lambda a, b: 0xFEDCB000,
    "auipc t0, 0; auipc %0, 1; sub %0, %0, t0": lambda a, b: 4100,
    "lb %0, 3(%3)": lambda a, b: signed(a >> 24, 8),
    "lbu %0, 3(%3)": lambda a, b: a >> 24,
    "lh %0, 2(%3)": lambda a, b: signed(a >> 16, 16),
    "lhu %0, 1(%3)": lambda a, b: a >> 8 & 0xFFFF,
    "addi t0, %3, 99; sb %2, -99(t0); lw %0, (%3)": lambda a, b: a & ~255 | b & 255,
    "sh %2, 2(%3); fence; lw %0, (%3)": lambda a, b: a & 0xFFFF | b << 16,
}


def test_every_instruction_on_awkward_operands(bench):
    steps = "".join(
        f'word = a; __asm__ volatile("{it}" : "=&r"(r) : "r"(a), "r"(b), "r"(&word) : "t0", '
        '"memory"); *out++ = r;\n'
        for it in INSTRUCTIONS
    )
    kernel = bench.kernel(
        "const uint32_t *in = task->payload; uint32_t a = in[1], b = in[2], r, word;"
        f"uint32_t *out = (uint32_t *)task->l2 + in[0] * {len(INSTRUCTIONS)}; {steps}"
    )
    values = [0, 1, 7, 33, 0x7FFFFFFF, 0x80000000, 0xDEADBEEF, MASK]
    pairs = [(a, b) for a in values for b in values]
    requests = [struct.pack("<3I", index, *pair) for index, pair in enumerate(pairs)]
    bench.replay({"kernel": kernel, "l2_memory": "64 KiB"}, requests)
    results = iter(words(bench.dumped("l2")))
    for a, b in pairs:
        for text, rule in INSTRUCTIONS.items():
            assert next(results) == rule(a, b) & MASK, (text, a, b)


def test_globals_setup_locks_and_the_memory_functions(bench):
    kernel = bench.kernel(
        """uint32_t free = 0;
        while (!__atomic_compare_exchange_n(&lock, &free, 1, 0, __ATOMIC_ACQUIRE, 0)) free = 0;
        *(volatile uint32_t *)task->l2 += step;
        __atomic_store_n(&lock, 0, __ATOMIC_RELEASE);
        char text[8];
        memset(text, '-', 8); memcpy(text, "abc", 3); memmove(text + 1, text, 4);
        if (memcmp(text, "aabc----", 8)) __builtin_trap();""",
        before="static uint32_t lock, step = 2; void setup(const struct task *t) { step += 3; }",
    )
    assert bench.replay({"kernel": kernel}, [b""] * 100)["completed"] == 100
    assert words(bench.dumped("l2"))[0] == 5 * 100
