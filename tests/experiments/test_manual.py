"""The manual's sessions run as they are shown, and its links and references are current."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from harness import ROOT
from pages import BLOCK, assert_runs_as_shown

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/experiments.md"])
def test_a_page_runs_as_it_is_shown(tmp_path, page):
    (tmp_path / "offpath").write_text(f'#!/bin/sh\nexec {sys.executable} -P -m offpath "$@"')
    (tmp_path / "offpath").chmod(0o755)
    active = {"VIRTUAL_ENV": sys.prefix, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert_runs_as_shown(page, tmp_path, os.environ | active)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def test_every_link_leads_somewhere_and_the_index_has_every_page():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    index = (ROOT / "docs/README.md").read_text()
    assert {it.name for it in ROOT.glob("docs/*.md") if f"({it.name})" not in index} == {
        "README.md"
    }


def test_the_options_page_is_what_the_commands_say():
    command = [sys.executable, "-m", "offpath.cli.manual"]
    page = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (ROOT / "docs/command-options.md").read_text() == page, f"run {shlex.join(command)}"
