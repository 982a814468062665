"""Each way that one process can reach another of the same user, tried on this deployment's own."""

import ctypes
import errno
import os
import signal
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
PTRACE_SEIZE, PIDFD_GETFD = 0x4206, 438


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")


def process_vm_readv(pid):
    scratch = ctypes.create_string_buffer(8)
    local, remote = ((ctypes.c_size_t * 2)(at, 8) for at in (ctypes.addressof(scratch), 4096))
    # Access is checked before the address, so a fault means that it was granted.
    if (
        libc.process_vm_readv(pid, local, 1, remote, 1, 0) < 0
        and ctypes.get_errno() != errno.EFAULT
    ):
        checked(-1)


ROUTES = {
    "/proc/PID/fd": lambda pid: Path(f"/proc/{pid}/fd/1").readlink(),
    "/proc/PID/mem": lambda pid: os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY)),
    "/proc/PID/environ": lambda pid: os.close(os.open(f"/proc/{pid}/environ", os.O_RDONLY)),
    "ptrace": lambda pid: checked(libc.ptrace(PTRACE_SEIZE, pid, None, None)),
    "process_vm_readv": process_vm_readv,
    "pidfd_getfd": lambda pid: checked(libc.syscall(PIDFD_GETFD, os.pidfd_open(pid), 1, 0)),
    "signal": lambda pid: os.kill(pid, 0),
}


def open_routes(pid):
    def is_open(route):
        try:
            route(pid)
        except PermissionError:
            return False
        return True

    return [name for name, route in ROUTES.items() if is_open(route)]


def survey(pids):
    """The routes open to each process, and to a child of ours, which shows that they work."""
    child = os.posix_spawn(
        "/bin/cat", ["cat"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, os.pipe()[0], 0)]
    )
    try:
        return {name: open_routes(pid) for name, pid in {**pids, "own child": child}.items()}
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
