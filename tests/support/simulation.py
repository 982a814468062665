"""Scenarios and captures for tests of the NIC model."""

import json
import struct
import subprocess
from ipaddress import ip_address

import tomli_w

from offpath import installation

ETHERNET = bytes(12) + b"\x08\x00"


def offpath_sim(*arguments, **options):
    command = [installation.binaries() / "offpath-sim", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


class Bench:
    """A folder to simulate in. The built-in kernels are compiled once, and kept beside it."""

    def __init__(self, folder):
        self.folder, self.images = folder, folder.parent / "kernel-images"
        self.images.mkdir(exist_ok=True)

    def write(self, name, content):
        file = self.folder / name
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    def kernel(self, body, name="own.c", before=""):
        header = "#include <offpath_kernel.h>\n"
        self.write(name, f"{header}{before}\nvoid kernel(const struct task *task) {{ {body} }}\n")
        return name

    def _image(self, kernel):
        if "." in kernel:
            return kernel
        if not (image := self.images / kernel).exists():
            done = offpath_sim("compile", kernel, image)
            assert done.returncode == 0, done.stderr
        return str(image)

    def scenario(self, *tenants, **settings):
        tenants = [{**it, "kernel": self._image(it["kernel"])} for it in tenants]
        return self.write("scenario.toml", tomli_w.dumps({**settings, "tenants": tenants}))

    def run(self, *tenants, options=(), **settings):
        done = offpath_sim("run", self.scenario(*tenants, **settings), "--json", *options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def one(self, tenant, **settings):
        return self.run(tenant, **settings)["tenants"][0]

    def replay(self, tenant, payloads, **settings):
        """Runs a tenant on these payloads, and keeps its memory for `dumped`."""
        self.write("in.pcap", pcap([ETHERNET + udp(payload) for payload in payloads]))
        options = ["--dump", self.folder / "dump"]
        return self.one(tenant, pcap="in.pcap", options=options, **settings)

    def dumped(self, kind, tenant=0):
        return (self.folder / "dump" / f"{tenant}.{kind}").read_bytes()


def tenant(kernel, size=64, packets=None, traffic=(), **settings):
    count = {} if packets is None else {"packets": packets}
    return {"kernel": kernel, "traffic": {"size": size, **count, **dict(traffic)}, **settings}


def ip(body, protocol, to="10.0.0.1", ecn=0):
    address = ip_address(to)
    if address.version == 6:
        header = struct.pack(">IHBB16x", 6 << 28 | ecn << 20, len(body), protocol, 64)
    else:
        header = struct.pack(">BBH4xBB6x", 0x45, ecn, 20 + len(body), 64, protocol)
    return header + address.packed + body


def udp(payload, port=9, **options):
    return ip(struct.pack(">4H", 1000, port, 8 + len(payload), 0) + payload, 17, **options)


def tcp(payload, port, **options):
    """With twelve bytes of options."""
    return ip(struct.pack(">HH8xB19x", 1000, port, 8 << 4) + payload, 6, **options)


def pcap(frames, order="<", nanoseconds=False, link=1, gap_us=0, snap=65535):
    magic, ticks = (0xA1B23C4D, 1000) if nanoseconds else (0xA1B2C3D4, 1)
    records = [
        struct.pack(f"{order}4I", 1_700_000_000, index * gap_us * ticks, len(it[:snap]), len(it))
        + it[:snap]
        for index, it in enumerate(frames)
    ]
    return struct.pack(f"{order}IHH8xII", magic, 2, 4, snap, link) + b"".join(records)


def words(data):
    return list(struct.unpack_from(f"<{len(data) // 4}I", data))
