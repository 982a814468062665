"""How to find and start Grafana."""

import configparser
import os
import secrets
import tomllib
from dataclasses import dataclass
from pathlib import Path

from offpath import installation
from offpath.base.errors import OffpathError
from offpath.dashboard import provisioning
from offpath.dashboard.servers import LOOPBACK, Server

CURE = """\
`nix run .#dashboard` brings it. On Debian or Ubuntu, these install it:

  sudo mkdir -p /etc/apt/keyrings
  sudo wget -O /etc/apt/keyrings/grafana.asc https://apt.grafana.com/gpg.key
  echo 'deb [signed-by=/etc/apt/keyrings/grafana.asc] https://apt.grafana.com stable main' |
    sudo tee /etc/apt/sources.list.d/grafana.list
  sudo apt-get update && sudo apt-get install grafana

Elsewhere, unpack it from https://grafana.com/grafana/download and put its bin/ on PATH."""
#: Where Grafana's deb and rpm move the plugins that it comes with, such as that for Prometheus.
_PACKAGED_PLUGINS = Path("/var/lib/grafana/plugins-bundled")


def _ini(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Grafana:
    program: Path
    home: Path

    @classmethod
    def find(cls) -> "Grafana":
        found = installation.which("grafana")
        if not found:
            raise OffpathError(f"Grafana is not installed; {CURE}")
        program = Path(found).resolve()
        # As its archive lays it out, and as packages do.
        for home in (program.parent.parent, program.parent.parent / "share/grafana"):
            if (home / "conf/defaults.ini").is_file():
                # A package's /usr/sbin/grafana is a script that adds the system's configuration.
                return cls(it if (it := home / "bin/grafana").is_file() else program, home)
        raise OffpathError(f"{program} has no conf/defaults.ini near it; {CURE}")

    def _bundled_plugins(self) -> Path | None:
        """Since 13.2 the data source for Prometheus is a plugin, which a build may lack."""
        if (self.home / "public/app/plugins/datasource/prometheus/plugin.json").is_file():
            return None
        for folder in (self.home / "data/plugins-bundled", _PACKAGED_PLUGINS):
            if os.access(folder, os.R_OK | os.X_OK) and any(folder.glob("*prometheus*")):
                return folder
        raise OffpathError(f"the Grafana in {self.home} has no data source for Prometheus; {CURE}")

    def server(self, folder: Path, port: int, dashboards: Path, prometheus: str) -> Server:
        paths = {
            "data": folder / "grafana",
            "logs": folder / "grafana/logs",
            "plugins": folder / "grafana/plugins",
            "provisioning": provisioning.sources() / "provisioning",
        }
        if bundled := self._bundled_plugins():
            paths["bundled_plugins"] = bundled
        settings = configparser.ConfigParser(interpolation=None)
        shared = tomllib.loads((provisioning.sources() / "grafana.toml").read_text())
        for section, values in shared.items():
            settings[section] = {key: _ini(value) for key, value in values.items()}
        settings.read_dict(
            {
                "paths": paths,
                "server": {"http_addr": LOOPBACK, "http_port": port},
                "security": {"secret_key": secrets.token_hex()},
                "dashboards": {"default_home_dashboard_path": dashboards / "overview.json"},
                "log": {"mode": "console"},
            }
        )
        file = folder / "grafana.ini"
        with file.open("w") as stream:
            settings.write(stream)
        # Settings meant for another Grafana would override these.
        inherited = {k: v for k, v in installation.environment().items() if not k.startswith("GF_")}
        ours = {"OFFPATH_PROMETHEUS": prometheus, "OFFPATH_DASHBOARDS": str(dashboards)}
        command = [str(self.program), "server", f"--homepath={self.home}", f"--config={file}"]
        return Server("Grafana", port, command, "/api/health", inherited | ours)
