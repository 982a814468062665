"""`report.html`: one file that needs nothing else, made from the run directory alone."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from offpath.results import claims, interference, store

FILE = "report.html"

FIDELITIES = {
    "hardware": "on the real RDMA NICs or DPUs of the run's machines",
    "software": "real code on stand-in devices",
    "emulated": "under CPU emulation",
    "simulated": "in a model",
}


def embed(file: Path, media_type: str) -> str | None:
    if not file.exists():
        return None
    return f"data:{media_type};base64,{base64.b64encode(file.read_bytes()).decode()}"


def _section(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    link = str(result.get("link", ""))
    return {
        "method": "",
        "source": "",
        **result,
        "link": link if link.startswith(("https://", "http://")) else "",
        "tally": Counter(claim["verdict"] for claim in result["claims"]),
        "has_earlier_rule": store.has_earlier_rule(result),
        "disturbance": result.get("disturbed") and interference.describe(result["interference"]),
        "figure": embed(folder / "figure.svg", "image/svg+xml"),
        "data": embed(folder / store.DATA, "text/csv"),
    }


def _paper(ids: Sequence[str], sections: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    own = [sections[id_] for id_ in ids if id_ in sections]
    return {
        "figures": {id_: sections.get(id_) for id_ in ids},
        "tally": sum((it["tally"] for it in own), Counter[str]()),
        "link": next(filter(None, (it["link"] for it in own)), ""),
        # The section is the figure's, and not the paper's.
        "source": own[0]["source"].partition(", §")[0] if own else "",
    }


def contents(run: store.Run) -> dict[str, Any]:
    """What a page about the run can show. It covers the experiments that have ended so far."""
    sections = {
        id_: _section(run.directory / id_, result) for id_ in run.ids if (result := run.result(id_))
    }
    names = dict.fromkeys(id_.partition("/")[0] for id_ in run.ids)
    papers = {
        name: _paper([it for it in run.ids if it.startswith(f"{name}/")], sections)
        for name in names
    }
    # Those of ours, and of a user's, that make no claim.
    unscored = [name for name, it in papers.items() if not it["tally"] and not it["link"]]
    return {
        "run": run.manifest,
        "papers": {name: it for name, it in papers.items() if name not in unscored},
        "unscored": {id_: it for name in unscored for id_, it in papers[name]["figures"].items()},
        "results": list(sections.values()),
        "tally": sum((it["tally"] for it in papers.values()), Counter[str]()),
        "meanings": claims.MEANINGS,
        "fidelities": FIDELITIES,
    }


def page(run: store.Run, **live: object) -> str:
    """`live` has `refresh`, in seconds, and the `under_way` experiment's section."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return templates.get_template(FILE).render(contents(run) | live)


def write(run: store.Run) -> Path:
    store.write_text(run.directory / FILE, page(run))
    return run.directory / FILE
