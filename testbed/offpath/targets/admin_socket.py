"""Lets `offpath status`, `weight` and `reload` reach an `offpath up` with other machines.

`offpathd admin-proxy` holds the state directory and the socket, and passes each request on.
"""

import json
import os
import select
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offpath import installation
from offpath.base import parts, processes
from offpath.base.errors import OffpathError, UsageError

if TYPE_CHECKING:
    from offpath.targets.spread import SpreadApp


class AdminSocket:
    def __init__(self, manifest: Path) -> None:
        self._manifest = manifest
        streams: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command, env = [installation.offpathd(), "admin-proxy"], installation.environment()
        self._proxy = processes.spawn(command, env=env, process_group=0, text=True, **streams)
        self._read()

    def _read(self) -> str:
        assert self._proxy.stdout
        line: str = self._proxy.stdout.readline()
        if not line:
            raise OffpathError(self._proxy.communicate()[1].removeprefix("offpath: ").strip())
        return line

    def close(self) -> None:
        if self._proxy.returncode is None:
            self._proxy.communicate()

    def open(self) -> None:
        print(file=self._proxy.stdin, flush=True)
        self._read()

    def answer(self, app: "SpreadApp", within: float) -> None:
        """Serves one request, if one comes in that many seconds."""
        assert self._proxy.stdout
        if not select.select([self._proxy.stdout], [], [], within)[0]:
            return
        request = json.loads(self._read())
        try:
            gathered = None
            match request:
                case "Traces":
                    gathered = parts.gather(app.askers, "traces")
                case {"Logs": first}:
                    gathered = parts.gather(app.askers, "logs", str(first))
                case {"Restart": functions}:
                    app.reload(self._manifest, functions)
                case {"Weigh": {"tenant": tenant, "weight": weight}}:
                    app.set_weight(tenant, weight)
                case "Reload":
                    app.reload(self._manifest)
                case "Metrics":
                    raise UsageError("each machine has its own metrics; see `offpath dashboard`")
            status = {"pid": os.getpid(), **app.status()} if gathered is None else None
            outcome: object = {"Ok": status or {"parts": gathered}}
        except OffpathError as error:
            outcome = {
                "Err": {"Refused" if isinstance(error, UsageError) else "Failed": str(error)}
            }
        print(json.dumps(outcome), file=self._proxy.stdin, flush=True)
