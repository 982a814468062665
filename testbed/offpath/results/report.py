"""`report.html`: one file that needs nothing else, made from the run directory alone."""

import base64
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from offpath.results import claims, store

FILE = "report.html"

FIDELITIES = {
    "hardware": "on the real RDMA NICs or DPUs of the run's machines",
    "software": "real code on stand-in devices",
    "emulated": "under CPU emulation",
    "simulated": "in a model",
}


def _embed(file: Path, media_type: str) -> str | None:
    if not file.exists():
        return None
    return f"data:{media_type};base64,{base64.b64encode(file.read_bytes()).decode()}"


def _section(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    return {
        "method": "",
        **result,
        "figure": _embed(folder / "figure.svg", "image/svg+xml"),
        "data": _embed(folder / store.DATA, "text/csv"),
    }


def write(run: store.Run) -> Path:
    """Covers the experiments that have ended so far."""
    ended = [(run.directory / id_, run.result(id_)) for id_ in run.ids]
    results = [_section(folder, result) for folder, result in ended if result]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template(FILE).render(
        run=run.manifest,
        results=results,
        tally=Counter(claim["verdict"] for result in results for claim in result["claims"]),
        meanings=claims.MEANINGS,
        fidelities=FIDELITIES,
    )
    store.write_text(run.directory / FILE, page)
    return run.directory / FILE
