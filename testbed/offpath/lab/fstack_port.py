"""F-Stack on an inventory's ingress, on the port that its own configuration gives it.

One process at a time can have that port, so each is started for its turn.
"""

import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Self

from offpath.apps import Manifest
from offpath.base.errors import OffpathError
from offpath.base.processes import POLL_S, TIME_LIMIT_S
from offpath.lab import fstack
from offpath.targets import Service, Target
from offpath.targets.inventory import Remote

#: Where F-Stack's guide installs them.
CONFIG, NGINX = "/etc/f-stack.conf", "/usr/local/nginx_fstack/sbin/nginx"


class PortRig(fstack.Rig):
    target: Remote

    def __init__(self, target: Remote) -> None:
        super().__init__(target)
        #: By the stand-in that names each: its process's name, and what starts it.
        self._starters: dict[str, tuple[str, Callable[[], Service]]] = {}
        self._warm_ups: dict[str, Callable[[Service], None]] = {}
        self._running: tuple[str, Service] | None = None

    def __enter__(self) -> Self:
        return self

    def _find_obstacle(self) -> str | None:
        target, ingress = self.target, self.target.inventory.with_role("ingress")
        if not ingress or "worker" in ingress[0].roles:
            return "F-Stack needs an ingress node that is no worker"
        if reason := self._probe():
            return f"on {ingress[0].name}, {reason}"
        config = target.run(
            ["sh", "-c", f"test -x {NGINX} && cat {CONFIG} || true"], place=target.ingress
        )
        if not (address := re.search(r"^\s*addr\s*=\s*([\d.]+)", config, re.MULTILINE)):
            return f"F-Stack needs {NGINX} on {ingress[0].name}, and a port's `addr` in {CONFIG}"
        self._address = f"{address[1]}:{fstack.HTTP_PORT}"
        return None

    def _stand_in(self, name: str, start: Callable[[], Service]) -> Service:
        self._starters[f"fstack:{name}"] = name, start
        return Service(f"fstack:{name}")

    def gateway(self, name: str, manifest: Manifest) -> Service:
        app = fstack.with_config(manifest, CONFIG)
        return self._stand_in(name, partial(self.target.deploy_on_hosts, name, app, self._address))

    def deploy_behind(self, name: str, manifest: Manifest) -> Service:
        return self.target.deploy_on_hosts(name, manifest)

    def behind_nginx(self, name: str, service: Service) -> Service:
        def start() -> Service:
            proxy = self._start_nginx(name, NGINX, CONFIG, self._address, service.address)
            return service.behind(proxy)

        return self._stand_in(name, start)

    def warm_up(self, services: Mapping[str, Service], how: fstack.WarmUp) -> None:
        """Those on F-Stack are warmed up each time that they start."""
        self._warm_ups = {it.url: partial(how, series) for series, it in services.items()}
        super().warm_up({s: it for s, it in services.items() if it.url not in self._starters}, how)

    def turn(self, service: Service) -> Service:
        if self._running and self._running[0] != service.url:
            self.target.stop(self._starters[self._running[0]][0])
            self._running = None
        if not self._running and service.url in self._starters:
            started = self._starters[service.url][1]()
            self._running = service.url, started
            self._await_link(started)
            self._warm_ups[service.url](started)
        return self._running[1] if self._running else service

    def _await_link(self, service: Service) -> None:
        """A port comes up some seconds after its driver has started."""
        give_up = time.monotonic() + TIME_LIMIT_S
        while True:
            try:
                self.target.fetch(service.url)
            except OffpathError as error:
                if time.monotonic() > give_up:
                    cause = f"F-Stack does not answer at {self._address} ({error})"
                    raise OffpathError(f"{cause}; the client must reach that port") from error
                time.sleep(POLL_S)
            else:
                return


def rig(target: Target) -> fstack.Rig:
    """The one that suits `target`."""
    return PortRig(target) if isinstance(target, Remote) else fstack.Rig(target)
