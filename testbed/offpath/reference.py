"""The manual's results: one stored run, and the page that is generated from it.

`python -m offpath.reference RUN` makes RUN that run, once `offpath bench --json` has been saved in
it as `bench.json`.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import jinja2

from offpath import installation
from offpath.base.errors import UsageError
from offpath.bench import Result
from offpath.results import report, store

DOCS = installation.root() / "docs"
RUN, PAGE = DOCS / "reference-run", DOCS / "results.md"
BENCH = "bench.json"


def _text(value: object) -> str:
    """Keeps it within its table cell, and from being read as Markdown."""
    return re.sub(r"([\\|*<\[`$]|\b_)", r"\\\1", " ".join(str(value).split()))


def _benchmarks(run: store.Run) -> list[Result]:
    return [Result.from_json(it) for it in json.loads((run.directory / BENCH).read_bytes())]


def page(run: store.Run) -> str:
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, finalize=_text, trim_blocks=True)
    contents = report.contents(run) | {"benchmarks": _benchmarks(run)}
    return templates.get_template("reference.md.j2").render(contents)


def adopt(run: store.Run) -> None:
    """Keeps what the figures and verdicts are derived from."""
    for id_ in run.ids:
        if not run.is_ok(id_) or (run.result(id_) or {}).get("disturbed"):
            raise UsageError(f"{id_} is unfinished or disturbed, so it cannot be cited")
    if disturbed := [it.name for it in _benchmarks(run) if it.disturbed]:
        raise UsageError(f"the benchmark {disturbed[0]} is disturbed, so it cannot be cited")
    if run.directory != RUN:
        shutil.rmtree(RUN)
        for id_ in run.ids:
            (RUN / id_).mkdir(parents=True)
            for name in (store.DATA, store.RESULT):
                shutil.copy(run.directory / id_ / name, RUN / id_)
        for name in (store.MANIFEST, BENCH):
            shutil.copy(run.directory / name, RUN)
    PAGE.write_text(page(run), encoding="utf-8")


if __name__ == "__main__":
    try:
        adopt(store.Run.open(Path(sys.argv[1])))
    except (UsageError, OSError) as error:
        sys.exit(f"offpath: {error}")
