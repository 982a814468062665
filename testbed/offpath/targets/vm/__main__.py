"""Usage: python -m offpath.targets.vm COMMAND...

Runs COMMAND as root in an x86 guest that has a Soft-RoCE device, and exits with its status. The
guest sees the checkout and the working directory at their own paths, and gets the variables that
begin with RUST_ or OFFPATH_. OFFPATH_RDMA_ADDRESS is the address of the device.
"""

import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from offpath import installation
from offpath.base.errors import OffpathError, UsageError
from offpath.targets.vm.guest import Guest
from offpath.targets.vm.hardware import Board, Hardware, Nic, Share, can_share
from offpath.targets.vm.image import Image
from offpath.targets.vm.job import Job

ADDRESS = "10.1.0.1"


def run(command: Sequence[str], scratch: Path) -> int:
    image, here = Image.find("amd64"), Path.cwd()
    folders = {installation.root(), scratch}
    if can_share(here) and not here.is_relative_to(installation.root()):
        folders.add(here)
    board = Board(
        architecture=image.architecture,
        memory_mib=2048,
        cores=min(2, len(os.sched_getaffinity(0))),
        nics=[Nic("fabric", "52:54:00:01:00:01", ADDRESS, None)],
    )
    shares = [Share(folder, is_writable=True) for folder in folders]
    shares += [Share(it) for it in [installation.store()] if it]
    hardware = Hardware(board=board, image=image, shares=shares)
    initramfs, console = scratch / "initramfs", scratch / "console"
    initramfs.write_bytes(image.initramfs())
    passed = {k: v for k, v in os.environ.items() if k.startswith(("RUST_", "OFFPATH_"))}
    passed["OFFPATH_RDMA_ADDRESS"] = ADDRESS
    with closing(Guest("guest", hardware, scratch / "guest", initramfs, console)) as guest:
        job = Job(guest, command, scratch / "output", directory=here, environment=passed)
        while True:
            status = job.wait(0.1)
            for line in job.new_lines():
                print(line, flush=True)
            if status is not None:
                return status


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        print(__doc__, end="", file=sys.stderr)
        return UsageError.exit_code
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="offpath-vm-") as scratch:
            return run(sys.argv[1:], Path(scratch))
    except OffpathError as error:
        print(f"offpath: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
