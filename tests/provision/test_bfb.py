"""`offpath bfb pack` and `inspect`. ci/check-bfb compares them with NVIDIA's tool."""

import gzip
import io
import json
import os
import resource
import subprocess
import sys

import pytest

from bfb_files import firmware, stand_in_base, stand_in_kernel, write_stream
from harness import ROOT, offpath
from offpath.base.errors import UsageError
from offpath.provision.bfb import contents, stream
from offpath.provision.bfb.pack import pack
from offpath.provision.bfb.stream import Image, Span

BF2 = "console=ttyAMA0 console=hvc0 earlycon=pl011,0x01000000 initrd=initramfs"


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "kernel").write_bytes(stand_in_kernel())
    (tmp_path / "initrd").write_bytes(b"the whole system!")
    stand_in_base(tmp_path / "base")
    return {name: tmp_path / name for name in ("base", "kernel", "initrd", "out")} | {
        "device": "bf2"
    }


def flags(inputs):
    return [f"--{name}={value}" for name, value in inputs.items()]


def summary(path):
    with contents.opened(path) as bfb:
        return bfb.summary()


def test_the_bytes_are_those_that_mlx_mkbfb_writes():
    # mlx-mkbfb --bl2-v1 =one --bl2-v2 =two --image =a-kernel OUT
    images = [(62, 0, b"a-kernel"), (1, 2, b"two"), (1, 1, b"one")]
    out = io.BytesIO()
    stream.write([Image(number, v, [Span.of(data)]) for number, v, data in images], out)
    assert out.getvalue() == bytes.fromhex(
        "4266021321203101 030000002fc459ef 0200000000000040 6f6e650000000000"
        "4266021321003201 030000002913559d 0000000000000040 74776f0000000000"
        "426602132100303e 08000000181c193b 0000000000000000 612d6b65726e656c"
    )


def test_what_is_packed_comes_back_out(inputs, tmp_path):
    assert offpath("bfb", "pack", *flags(inputs)).returncode == 0
    done = offpath("bfb", "inspect", inputs["out"], "--json", "--extract", tmp_path / "a/b")
    found = json.loads(done.stdout)
    assert (found["devices"], found["installs_on"], found["fault"]) == (["bf2"], None, None)
    assert found["boot_path"] == "VenHw(F019E406-8C9C-11E5-8797-001ACA00BFC4)/Image"
    assert found["cmdline"] == (tmp_path / "a/b/cmdline").read_text() == BF2
    for name in ("kernel", "initrd"):
        assert (tmp_path / "a/b" / name).read_bytes() == inputs[name].read_bytes()
    base = summary(inputs["base"])["images"]
    assert found["images"][:8] == base[:8]
    assert [(it["name"], it["version"]) for it in found["images"][8:]] == [
        *[("boot-desc", 0), ("boot-path", 0), ("boot-args", 0), ("boot-args", 2)],
        *[("image", 0), ("initramfs", 0)],
    ]
    assert "Offpath for BlueField-2" in offpath("bfb", "inspect", inputs["out"]).stdout


def test_two_packs_are_identical_and_need_only_the_standard_library(inputs, tmp_path):
    pack(**inputs, install="/dev/nvme0n1")
    os.utime(inputs["kernel"], (1, 1))
    again = [*flags(inputs | {"out": tmp_path / "again"}), "--install", "--disk=/dev/nvme0n1"]
    command = [sys.executable, "-S", "-m", "offpath.bfb", "pack", *again]
    subprocess.run(command, cwd=ROOT / "testbed", check=True)
    assert (tmp_path / "again").read_bytes() == inputs["out"].read_bytes()
    assert summary(inputs["out"])["installs_on"] == "/dev/nvme0n1"


def test_a_large_initramfs_is_not_held_in_memory(inputs):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (48 << 20, 48 << 20))

    os.truncate(inputs["initrd"], 64 << 20)
    command = [sys.executable, "-m", "offpath.bfb", "pack", *flags(inputs)]
    subprocess.run(command, preexec_fn=limit, check=True)
    assert summary(inputs["out"])["images"][-1]["size"] == 64 << 20
    inputs["out"].unlink()


def test_nothing_of_the_bases_own_system_shadows_ours(inputs):
    shadows = {("boot-args", 1): b"root=/dev/sda", ("image", 1): b"old", ("initramfs", 1): b"old"}
    write_stream(inputs["base"], firmware() | shadows)
    pack(**inputs)
    found = summary(inputs["out"])
    assert (found["cmdline"], found["fault"]) == (BF2, None)


@pytest.mark.parametrize(
    ("given", "install", "packed"),
    [
        ("quiet initrd=initramfs", None, "quiet initrd=initramfs"),
        ('\ufeffa="$b  c"\r\n', None, 'a="$b  c" initrd=initramfs'),
        ("a -- b", "/dev/sda", "a initrd=initramfs offpath.install=/dev/sda -- b"),
        (None, None, BF2.replace("0x01000000", "0x13010000")),
    ],
)
def test_the_arguments_always_name_the_initramfs(inputs, given, install, packed):
    pack(**inputs | {"device": "BlueField-3"}, cmdline=given, install=install)
    assert summary(inputs["out"])["cmdline"] == packed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kernel": gzip.compress(stand_in_kernel())}, "`gzip -dc"),
        ({"kernel": b"MZ".ljust(60, b"\0") + b"@\0\0\0PE\0\0\x64\x86"}, "not an arm64"),
        ({"kernel": b"\0\0" + stand_in_kernel()[2:]}, "no EFI stub"),
        ({"initrd": b""}, "is empty"),
        ({"initrd": 1 << 32}, "under 4 GiB"),
        ({"base": b"<html>"}, "not a BFB"),
        ({"base": [0, 1], "device": "bf3"}, "no firmware for a BlueField-3"),
        ({"device": "bf4"}, "use bf2 or bf3"),
        ({"cmdline": "a\nb"}, "one line"),
        ({"cmdline": "a" * 2040}, "reads only 2047"),
        ({"cmdline": "offpath.install"}, "pass --install"),
        ({"install": "/dev/sda init=/bin/sh"}, "names no disk"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_leaves_the_old_output(inputs, tmp_path, change, cause):
    for name, value in change.items():
        match value:
            case bytes():
                inputs[name].write_bytes(value)
            case int():
                os.truncate(inputs[name], value)
            case list():
                stand_in_base(inputs[name], value)
            case _:
                inputs[name] = value
    inputs["out"].write_text("old")
    with pytest.raises(UsageError, match=cause):
        pack(**inputs)
    assert inputs["out"].read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 4


def test_only_a_file_of_its_own_is_replaced(inputs, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for change, cause in [
        ({"out": inputs["base"]}, "also an input"),
        ({"out": pipe}, "not a regular file"),
        ({"out": tmp_path / "no/out"}, "cannot write"),
        ({"kernel": pipe}, "not a regular file"),
        ({"kernel": tmp_path / "no"}, "cannot read"),
    ]:
        with pytest.raises(UsageError, match=cause):
            pack(**inputs | change)


def test_every_cut_and_every_damaged_byte_is_noticed(tmp_path):
    images = {("bl2", 1): b"one", ("bl2", 2): b"two", ("bl33", 0): b"uefi", ("image", 0): b"linux"}
    good = write_stream(path := tmp_path / "bfb", images).read_bytes()
    cuts = [good[:size] for size in range(len(good))]
    flips = [good[:at] + bytes([good[at] ^ 0xFF]) + good[at + 1 :] for at in range(len(good))]
    for bad in [*cuts, *flips, good + b"\0", good + good]:
        path.write_bytes(bad)
        with pytest.raises(UsageError, match=r"truncated|corrupt|not a BFB"):
            summary(path)
    done = offpath("bfb", "inspect", path, "--json")
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize(("stage", "name"), [("bl31", "BL31"), ("bl33", "UEFI")])
def test_firmware_that_cannot_reach_a_kernel_is_refused(inputs, stage, name):
    images = {key: it for key, it in firmware().items() if key[0] != stage}
    write_stream(inputs["base"], images)
    done = offpath("bfb", "pack", *flags(inputs))
    assert (done.returncode, f"lacks {name}," in done.stderr) == (2, True)
    packed = write_stream(inputs["out"], images | {("image", 0): stand_in_kernel()})
    assert f"lacks {name}," in summary(packed)["fault"]
