"""Runs a page of the manual."""

import re
import shlex
import socket
import subprocess

from harness import ROOT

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


def assert_runs_as_shown(page, folder, env, **user):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    text = (ROOT / page).read_text().replace("127.0.0.1:8080", address)
    script, outputs = session(text.replace("app.toml &", f"app.toml --listen {address} &"))
    env = env | {"OFFPATH_STATE_DIR": str(folder / "state"), "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        ["bash", "-c", script], cwd=folder, env=env, capture_output=True, text=True, **user
    )
    assert done.returncode == 0, done.stderr
    assert outputs
    for shown, printed in zip(outputs, done.stdout.split(f"{END}\n")[:-1], strict=True):
        assert re.fullmatch(re.escape(shown).replace("…", ".*"), printed, re.DOTALL), printed
