"""The manual's sessions run as they are shown, and its links and references are current."""

import os
import re
import shlex
import socket
import subprocess
import sys

import pytest

from harness import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
END = "-- end of output --"


def session(page):
    """A script that saves the page's files and runs its commands, and what each should print."""
    script, outputs = ["set -e", "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"], []
    for language, text in BLOCK.findall(page):
        if language == "console":
            for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, _, output = step.partition("\n")
                script += [re.sub(r" &$", " >&2 &", command), f"echo '{END}'"]
                outputs.append(output)
        elif named := re.match(r"# (\S+/\S+)\n", text):
            script.append(f"mkdir -p $(dirname {named[1]})")
            script.append(f"printf %s {shlex.quote(text)} >{named[1]}")
    return "\n".join(script), outputs


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_a_page_runs_as_it_is_shown(tmp_path, page):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    text = (ROOT / page).read_text().replace("127.0.0.1:8080", address)
    script, outputs = session(text.replace("app.toml &", f"app.toml --listen {address} &"))
    (tmp_path / "offpath").write_text(f'#!/bin/sh\nexec {sys.executable} -P -m offpath "$@"')
    (tmp_path / "offpath").chmod(0o755)
    env = os.environ | {"OFFPATH_STATE_DIR": str(tmp_path / "state"), "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert outputs
    for shown, printed in zip(outputs, done.stdout.split(f"{END}\n")[:-1], strict=True):
        assert re.fullmatch(re.escape(shown).replace("…", ".*"), printed, re.DOTALL)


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
