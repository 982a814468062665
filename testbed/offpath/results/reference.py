"""The manual's results: one stored run, and the page that is generated from it.

`python -m offpath.results.reference RUN` makes RUN that run.
"""

import re
import shutil
import sys
from pathlib import Path

import jinja2

from offpath import installation
from offpath.errors import UsageError
from offpath.results import report, store

DOCS = installation.root() / "docs"
RUN, PAGE = DOCS / "reference-run", DOCS / "results.md"


def _text(value: object) -> str:
    """Keeps it within its table cell, and from being read as Markdown."""
    return re.sub(r"([\\|*<\[`$]|\b_)", r"\\\1", " ".join(str(value).split()))


def page(run: store.Run) -> str:
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, finalize=_text, trim_blocks=True)
    return templates.get_template("reference.md.j2").render(report.contents(run))


def adopt(run: store.Run) -> None:
    """Keeps what the figures and verdicts are derived from."""
    for id_ in run.ids:
        if not run.is_ok(id_) or (run.result(id_) or {}).get("disturbed"):
            raise UsageError(f"{id_} is unfinished or disturbed, so it cannot be cited")
    if run.directory != RUN:
        shutil.rmtree(RUN)
        for id_ in run.ids:
            (RUN / id_).mkdir(parents=True)
            for name in (store.DATA, store.RESULT):
                shutil.copy(run.directory / id_ / name, RUN / id_)
        shutil.copy(run.directory / store.MANIFEST, RUN)
    PAGE.write_text(page(run), encoding="utf-8")


if __name__ == "__main__":
    try:
        adopt(store.Run.open(Path(sys.argv[1])))
    except UsageError as error:
        sys.exit(f"offpath: {error}")
