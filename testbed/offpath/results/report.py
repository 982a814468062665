"""`report.html`: one file that needs nothing else, made from the run directory alone."""

import base64
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from offpath.results import claims, store

FILE = "report.html"

FIDELITIES = {
    "hardware": "on the devices that the paper used",
    "software": "real code on stand-in devices",
    "emulated": "under CPU emulation",
    "simulated": "in a model",
}


def _embed(file: Path, media_type: str) -> str | None:
    if not file.exists():
        return None
    return f"data:{media_type};base64,{base64.b64encode(file.read_bytes()).decode()}"


def _section(folder: Path) -> dict[str, Any]:
    return {
        **store.read_json(folder / "result.json"),
        "figure": _embed(folder / "figure.svg", "image/svg+xml"),
        "data": _embed(folder / "data.csv", "text/csv"),
    }


def write(directory: Path) -> None:
    """Covers the experiments that have ended so far."""
    manifest = store.read_json(directory / "manifest.json")
    folders = [directory / id_ for id_ in manifest["parameters"]]
    results = [_section(folder) for folder in folders if (folder / "result.json").exists()]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template(FILE).render(
        run=manifest,
        results=results,
        tally=Counter(claim["verdict"] for result in results for claim in result["claims"]),
        meanings=claims.MEANINGS,
        fidelities=FIDELITIES,
    )
    store.write_text(directory / FILE, page)
