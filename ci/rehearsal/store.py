"""Fills a store at the paths that Nix has named: with our builds, and with Debian's programs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from offpath import installation

ROOT = Path(__file__).resolve().parents[2]
#: Where the apps see what stands in for nixpkgs, and is not in /usr/bin.
ELSEWHERE = {
    ROOT / "target/tools": "/opt/tools",
    ROOT / ".venv": "/opt/venv",
    Path("/usr/sbin"): "/opt/sbin",
}
#: By a package's name in nixpkgs, its programs, or after a colon the Debian package that has them.
PROGRAMS = {
    "ansible": "ansible-playbook",
    "bash": "bash sh",
    "binutils": "readelf",
    "busybox": "busybox",
    "clang": "clang",
    "containerd": "containerd ctr",
    "coreutils": ":coreutils",
    "curl": "curl",
    "docker-registry": "docker-registry",
    "dpdk": "dpdk-testpmd",
    "etcd": "etcd",
    "findutils": "find xargs",
    "gcc": "cc gcc as ld",
    "glibc": "ldd",
    "gnugrep": "grep",
    "gnused": "sed",
    "gnutar": "tar",
    "grafana": "grafana",
    "haproxy": "haproxy",
    "iproute2": "ip ss rdma",
    "kubernetes": "kubectl kubelet kube-apiserver kube-controller-manager kube-scheduler",
    "lld": "ld.lld wasm-ld",
    "memcached": "memcached",
    "nftables": "nft",
    "nginx": "nginx",
    "nodejs": "node",
    "openssh": "ssh ssh-keygen",
    "openssl": "openssl",
    "postgresql": "pgbench",
    "prometheus": "prometheus",
    "qemu": "qemu-system-x86_64 qemu-system-aarch64",
    "redis": "redis-server redis-benchmark",
    "runc": "runc",
    "sockperf": "sockperf",
    "util-linux": ":util-linux :mount",
    "wrk": "wrk",
    "yosys": "yosys",
}


def _run(*command: object, **options: Any) -> str:
    return subprocess.check_output([str(it) for it in command], text=True, **options)


def _script(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(0o755)


def _programs(word: str) -> list[str]:
    if not word.startswith(":"):
        return [word]
    return re.findall(r"^(?:/usr)?/s?bin/(\S+)$", _run("dpkg", "--listfiles", word[1:]), re.M)


class Store:
    def __init__(self, top: Path, work: Path, derivations: dict[str, Any]) -> None:
        """`top` has nix/store in it."""
        self._top, self._work, self._derivations = top, work, derivations

    def at(self, path: str) -> Path:
        return self._top / path.lstrip("/")

    def _writable(self, source: str) -> Path:
        copy = Path(shutil.copytree(self.at(source), self._work / Path(source).name))
        _run("chmod", "-R", "u+w", copy)
        return copy

    def _build_stack(self) -> None:
        stack = self._derivations["stack"]
        source, out = self._writable(stack["source"]), self.at(stack["out"])
        command = ["cargo", "build", "--offline", "--locked", "--profile=testing-large"]
        command += [
            *stack["cargoBuildFlags"],
            f"--features={','.join(stack['cargoBuildFeatures'])}",
        ]
        command += [f"--target-dir={ROOT}/target", "--message-format=json-render-diagnostics"]
        built = map(json.loads, _run("unshare", "--net", *command, cwd=source).splitlines())
        for it in built:
            kinds = set(it.get("target", {}).get("kind", []))
            for file in it.get("filenames", []) if kinds & {"bin", "cdylib"} else []:
                if "bin" in kinds or file.endswith(".so"):
                    _run("install", "-Dst", out / ("bin" if "bin" in kinds else "lib"), file)
        # The shim records where DPDK is, so it is built with that where the apps will see it.
        tools = ELSEWHERE[ROOT / "target/tools"]
        variables = {"out": str(out), "TMPDIR": str(self._work), "DPDK_ROOT": f"{tools}/root"}
        steps = f"""mount -t tmpfs tmpfs /opt; mount --mkdir --bind {ROOT}/target/tools {tools}
            wrapProgram() {{ test -x $1; }}
            {stack["postInstall"]}"""
        alone = ["unshare", "--net", "--mount"]
        _run(*alone, "bash", "-ec", steps, cwd=source, env=os.environ | variables)

    def _build_python(self, out: Path) -> None:
        testbed = self._derivations["testbed"]
        _run("/usr/bin/python3", "-m", "venv", "--without-pip", out)
        [packages] = out.glob("lib/*/site-packages")
        pip = [sys.executable, "-m", "pip", "install", "--quiet"]
        install = [*pip, f"--target={packages}"]
        _run(*install, "--constraint", ROOT / "ci/constraints.txt", *testbed["dependencies"])
        source, builder = self._writable(testbed["source"]), self._work / "build-system"
        _run(*pip, f"--target={builder}", *testbed["buildSystem"])
        alone = ["--no-deps", "--no-index", "--no-build-isolation", source]
        _run("unshare", "--net", "env", f"PYTHONPATH={builder}", *install, *alone)

    def _stand_in(self, folder: str) -> None:
        name = Path(folder).parent.name.partition("-")[2]
        if name.startswith("python3") and name.endswith("-env"):
            return self._build_python(self.at(folder).parent)
        known = [it for it in PROGRAMS if re.search(rf"(^|-){it}(-|$)", name)]
        assert known, f"nothing stands in for {name}; add it to {__file__}"
        for program in (it for word in PROGRAMS[known[0]].split() for it in _programs(word)):
            if found := installation.which(program):
                for here, there in ELSEWHERE.items():
                    found = re.sub(f"^{re.escape(str(here))}", there, found)
                python = "/opt/venv/bin/python " if found.startswith("/opt/venv") else ""
                _script(self.at(folder) / program, f'#!/bin/sh\nexec {python}{found} "$@"\n')
        return None

    def fill(self) -> None:
        self._build_stack()
        texts = ""
        for app in self._derivations["apps"].values():
            _script(self.at(app["program"]), app["text"])
            texts += app["text"]
        on_path = ":".join(re.findall(r"^export PATH=(.*)", texts, re.M))
        shells = re.findall(r"^#!(.*)/bash", texts, re.M)
        for folder in {*re.findall(r"/nix/store/[^/:]+/bin", on_path), *shells}:
            self._stand_in(folder)
        for folder in shells:
            shutil.copy("/bin/bash", self.at(folder))
        variables = dict(re.findall(r"^(?:declare )?(OFFPATH_\w+)='?([^'\n]*)", texts, re.M))
        # Its own layout is only evaluated. Debian's guests have the same.
        _run("cp", "--archive", installation.guests(), self.at(variables["OFFPATH_GUESTS"]))
        _run(
            "install",
            "-Dt",
            self.at(variables["OFFPATH_DPU_BIN_DIR"]),
            installation.binaries("arm64") / "offpathd",
        )
        _run("chmod", "-R", "a+rX,a-w", self.at("/nix/store"))
