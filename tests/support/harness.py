"""Real deployments for tests."""

import ctypes
import http.client
import itertools
import json
import os
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import tomli_w

from offpath import apps, installation
from offpath.lab import fstack

ROOT = Path(__file__).resolve().parents[2]
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
BINARIES = [
    "offpathd",
    "offpath-echo",
    "offpath-boutique",
    "offpath-wordcount",
    "liboffpath.so",
    "liboffpath_python.so",
]
#: `ci/check-fstack` sets this, in a network namespace, to put every app's gateway on F-Stack.
ON_FSTACK = bool(os.environ.get("OFFPATH_TEST_FSTACK"))
TAP_NUMBERS = itertools.count()
#: The name in the certificates.
SERVER_NAME = "gateway.test"
P256 = "ec_paramgen_curve:prime256v1"


def offpath(*arguments, env=None, **options):
    """Runs the command line."""
    command = [sys.executable, "-m", "offpath", *map(str, arguments)]
    env = {**os.environ, **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, env=env, **options)


def eventually(probe, seconds=20):
    give_up = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < give_up, f"not true after {seconds} s"
        time.sleep(0.01)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def descendants(pid):
    children = [
        int(child)
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]
    return children + [it for child in children for it in descendants(child)]


@contextmanager
def at_a_breakpoint(pid):
    """Holds a process as a debugger does, which the supervisor allows for as long as it takes."""
    ptrace, seize, interrupt, detach = ctypes.CDLL(None).ptrace, 0x4206, 0x4207, 17
    assert ptrace(seize, pid, None, None) == ptrace(interrupt, pid, None, None) == 0
    os.waitpid(pid, 0)
    try:
        yield
    finally:
        ptrace(detach, pid, None, None)


def hang_a_thread(pid, name, until, seconds=20):
    """Holds one thread of that name, until `until` says that its process has been killed."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    thread = max(int(it.name) for it in threads if (it / "comm").read_text() == f"{name}\n")
    with at_a_breakpoint(thread):
        eventually(until, seconds)
        os.waitpid(thread, 0)


def remove_landlock():
    """As a preexec_fn: makes the kernel answer as one built without Landlock does."""
    load, jump_if, answer, allow, enosys = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000 | 38
    program = [(load, 0, 0, 0), (jump_if, 0, 1, 444), (answer, 0, 0, enosys), (answer, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in program))
    prctl, no_new_privs, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privs, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, 2, struct.pack("HP", len(program), ctypes.addressof(code))) == 0


class Stage:
    """A copy of what deployments need, which any user can read wherever the checkout is."""

    def __enter__(self):
        self.path = Path(tempfile.mkdtemp(prefix="offpath-test-"))
        self.path.chmod(0o755)
        for name in BINARIES:
            shutil.copy(installation.binaries() / name, self.path)
        for folder in ("testbed/offpath", "tests/support/functions", "examples"):
            shutil.copytree(ROOT / folder, self.path / Path(folder).name)
        subprocess.run(["chmod", "-R", "a+rX", self.path], check=True)
        # The function library needs only the standard library, so any Python will do.
        python = next(filter(self._runs, [os.path.realpath(sys.executable), "/usr/bin/python3"]))
        (self.path / "python3").symlink_to(python)
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.path)

    @staticmethod
    def _runs(python):
        try:
            return subprocess.run([python, "-c", "import ctypes"], **NOBODY).returncode == 0
        except OSError:
            return False

    def example(self, name):
        return self.path / "examples" / name / "app.toml"

    def private(self, text=""):
        """A file for the gateway alone, in a folder of its own."""
        file = Path(tempfile.mkdtemp(dir=self.path)) / "Secret"
        file.parent.chmod(0o755)
        file.write_bytes(text.encode())
        file.chmod(0o644)
        return file

    def tls(self, *key_options):
        """A `[gateway.tls]` table, with a new key and a certificate that it has signed itself."""
        certificate, key = self.private(), self.private()
        command = ["openssl", "req", "-x509", "-nodes", "-days", "1", "-out", certificate]
        command += ["-subj", f"/CN={SERVER_NAME}", "-addext", f"subjectAltName=DNS:{SERVER_NAME}"]
        command += ["-keyout", key, "-newkey", *(key_options or ["ec", "-pkeyopt", P256])]
        subprocess.run(command, check=True, capture_output=True)
        key.chmod(0o644)
        return {"certificate": str(certificate), "key": str(key)}

    def folder(self):
        """A new one that any user may write."""
        folder = Path(tempfile.mkdtemp(dir=self.path))
        folder.chmod(0o777)
        return folder

    def evaluators(self, functions, **settings):
        """Like `probes`, for `App.evaluate`."""
        return self.probes(functions, "evaluator.py", **settings)

    def probes(self, functions, script="probe.py", **settings):
        """A manifest in which each function is a probe, with the route `/NAME/*`."""
        command = ["python3", str(self.path / "functions" / script)]
        return {
            "functions": {name: {"command": command, **it} for name, it in functions.items()},
            "routes": [{"path": f"/{name}/*", "function": name} for name in functions],
            **settings,
        }


class App:
    def __init__(
        self,
        stage,
        manifest,
        *,
        as_nobody=True,
        state=None,
        listen="127.0.0.1:0",
        site=None,
        env=None,
        **popen,
    ):
        self.folder = stage.folder()
        self.state = state or self.folder / "state"
        self.tls, self.tap = None, fstack.Tap(next(TAP_NUMBERS)) if ON_FSTACK else None
        if self.tap:
            (self.folder / "fstack.ini").write_text(self.tap.config(idle_sleep_us=100))
            listen, as_nobody = self.tap.address, False
        if isinstance(manifest, dict):
            manifest = self.write(manifest)
        command = [stage.path / "offpathd", "up", manifest, "--listen", listen]
        if site:
            (self.folder / "site.json").write_text(json.dumps(site))
            command += ["--site", self.folder / "site.json"]
        env = {
            "PATH": f"{os.defpath}:{stage.path}",
            "PYTHONPATH": str(stage.path),
            "LD_LIBRARY_PATH": str(stage.path),
            "OFFPATH_STATE_DIR": str(self.state),
            **(env or {}),
        }
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=env,
                cwd=self.folder,
                **(NOBODY if as_nobody else {}),
                **{"stdout": log, "stderr": log, **popen},
            )

    def write(self, manifest):
        """Puts `manifest` where the app reads it, and has clients trust its certificate."""
        gateway = manifest.get("gateway", {})
        if "tls" in gateway:
            self.tls = ssl.create_default_context(cafile=gateway["tls"]["certificate"])
        if self.tap:
            manifest = {**manifest, "gateway": {**gateway, "fstack": {"config": "fstack.ini"}}}
        file = self.folder / "app.toml"
        file.write_text(tomli_w.dumps(manifest))
        file.chmod(0o644)
        return file

    def __enter__(self):
        try:
            eventually(lambda: "offpath: serving" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
            self.address = self.status()["url"].partition("://")[2]
            if self.tap:
                self.tap.plug()
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(20)
        if self.tap:
            self.tap.clean_up()
        print(self.log)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def status(self):
        return apps.status(self.state)

    def pids(self):
        return {process["name"]: process["pid"] for process in self.status()["processes"]}

    def in_use(self):
        return [pool["in_use"] for pool in self.status()["pools"]]

    def assert_idle(self):
        eventually(lambda: set(self.in_use()) == {0})

    def connect(self, timeout=20):
        if not self.tls:
            return http.client.HTTPConnection(self.address, timeout=timeout)
        connection = http.client.HTTPSConnection(SERVER_NAME, timeout=timeout, context=self.tls)
        # No resolver knows the certificate's name.
        connection._create_connection = lambda *_: self.plain_socket(timeout)
        return connection

    def plain_socket(self, timeout=20):
        host, port = self.address.split(":")
        return socket.create_connection((host, int(port)), timeout=timeout)

    def socket(self):
        plain = self.plain_socket()
        return self.tls.wrap_socket(plain, server_hostname=SERVER_NAME) if self.tls else plain

    def request(self, path, body=None, headers=None, method=None):
        with closing(self.connect()) as connection:
            connection.request(
                method or ("GET" if body is None else "POST"), path, body, headers or {}
            )
            response = connection.getresponse()
            response.body = response.read()
            return response

    def evaluate(self, function, source):
        """The value of an expression in an evaluator, or the name of its `OSError`."""
        response = self.request(f"/{function}/", source)
        assert response.status == 200, response.body
        return json.loads(response.body)

    def json(self, path, value=None):
        response = self.request(path, json.dumps(value))
        assert response.status == 200, response.body
        return json.loads(response.body)
