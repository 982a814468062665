"""How to start Prometheus."""

import json
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path

from offpath import installation
from offpath.base import discovery, inbox
from offpath.base.errors import OffpathError, UsageError
from offpath.dashboard import provisioning
from offpath.dashboard.servers import LOOPBACK, Server

CURE = "`./offpath dashboard` fetches it on Debian and Ubuntu; elsewhere install it, or use Nix"
#: Apps are scraped each second, and a dashboard may be left running for days.
MOST_STORED = "2GB"


def _target(address: str) -> str:
    """From `HOST:PORT`, or from the URL of the page."""
    host = r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]"
    found = re.fullmatch(rf"(?:http://)?({host}):([0-9]{{1,5}})(?:/|/metrics)?", address.lower())
    if not found or not 0 < int(found[2]) < 1 << 16:
        raise UsageError(f"--scrape takes HOST:PORT, such as 127.0.0.1:9100, and not {address!r}")
    return f"{found[1]}:{int(found[2])}"


def server(folder: Path, port: int, inbox_port: int, scraped: Sequence[str] = ()) -> Server:
    """It reads the addresses in `scraped` besides the apps that announce themselves."""
    program = installation.which("prometheus")
    if not program:
        raise OffpathError(f"Prometheus is not installed; {CURE}")
    settings = tomllib.loads((provisioning.sources() / "prometheus.toml").read_text())
    for job in settings["scrape_configs"]:
        job["file_sd_configs"] = [{"files": ["targets/*.json"], "refresh_interval": "5s"}]
        job["static_configs"] = [{"targets": sorted(set(map(_target, scraped)))}]
    settings["scrape_configs"].append(inbox.scrape_job(inbox_port))
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    # Prometheus would take characters of the real path for a pattern.
    (folder / "targets").symlink_to(discovery.targets())
    command = [
        program,
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'prometheus'}",
        f"--storage.tsdb.retention.size={MOST_STORED}",
        f"--web.listen-address={LOOPBACK}:{port}",
        # By default any page open in a browser on this machine could read it.
        "--web.cors.origin=offpath.invalid",
    ]
    # Debian's build keeps its web pages outside the program.
    unpacked = installation.tools()
    if Path(program).is_relative_to(unpacked):
        command.append(f"--web.local-assets={unpacked / 'root/usr/share/prometheus/web'}")
    return Server("Prometheus", port, command, "/-/ready", installation.environment())
