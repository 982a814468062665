"""Usage: python3 -m offpath.function.init MODULE.FUNCTION

Swift's INIT process, which `offpath up` starts for a function that has a `handler`.
OFFPATH_START is its start mode, and OFFPATH_RDMA its `rdma` table as JSON.
"""

import os
import sys

from offpath.function.pool import Pool
from offpath.function.rdma_abi import RdmaError


def main() -> str:
    """Returns why it has ended."""
    start = os.environ.get("OFFPATH_START") or "process"
    if len(sys.argv) != 2 or start not in {"process", "cold", "warm", "fork"}:
        return __doc__.strip()
    # The device is opened and the peers are called while Python imports all the rest.
    settings = os.environ.get("OFFPATH_RDMA")
    try:
        pool = Pool(settings, forks=start == "fork") if settings else None
    except RdmaError as error:
        return f"offpath: cannot use OFFPATH_RDMA: {error}"

    from offpath.function import forks
    from offpath.function.dispatch import Dispatcher
    from offpath.function.errors import CallError
    from offpath.function.forks import print_by_lines
    from offpath.function.handlers import Handler

    print_by_lines()
    handler = Handler(sys.argv[1])
    if handler.fault:
        print("offpath:", handler.fault.body.decode(), end="", file=sys.stderr)
        if "OFFPATH_ON_TRIAL" in os.environ:
            return "offpath: so the handler's new code cannot serve"
    in_child = None
    try:
        in_child = forks.prepare_own(pool is not None) if start == "fork" else None
    except forks.UnfitError as why:
        print(
            f"offpath: the handler {handler.name} starts warm, not by fork: {why}", file=sys.stderr
        )
        start = "warm"
    try:
        Dispatcher(handler, start, pool, in_child).serve()
    except (CallError, OSError) as error:
        return f"offpath: {error}"


if __name__ == "__main__":
    sys.exit(main())
