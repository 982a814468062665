"""Plays `hosts/ansible/` on some machines."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from offpath import installation
from offpath.base.errors import OffpathError
from offpath.base.ssh import AT_ONCE, CONNECT_S, Login

#: How long Ansible's shared connections outlive it, if it is killed.
PERSIST_S = 30


def program() -> str:
    if found := installation.which("ansible-playbook"):
        return found
    raise OffpathError("ansible-playbook is not installed; `./offpath deploy` installs it")


def _as_data(value: object) -> object:
    """With each text marked so that Ansible never takes it for a template.

    YAML's `!unsafe` would do that too, but it turns "" into null and "7" into a number.
    """
    if isinstance(value, Mapping):
        return {key: _as_data(it) for key, it in value.items()}
    if isinstance(value, list):
        return [_as_data(it) for it in value]
    return {"__ansible_unsafe": str(value)} if isinstance(value, str | Path) else value


def _connection(login: Login) -> dict[str, object]:
    return {
        "ansible_host": login.address,
        "ansible_port": login.port,
        "ansible_user": login.user,
        # DPUs that are reached through their hosts all have one address.
        "ansible_control_path": f"%(directory)s/{login.machine.name}",
        "ansible_ssh_args": shlex.join(
            [*login.options(), "-o", "ControlMaster=auto", "-o", f"ControlPersist={PERSIST_S}"]
        ),
    }


def play(variables: Mapping[Login, Mapping[str, object]], work: Path) -> bool:
    """Returns whether it succeeded on every machine. `work` is a private, short-named folder."""
    hosts = {it.machine.name: {**_connection(it), **own} for it, own in variables.items()}
    (work / "hosts.json").write_text(json.dumps(_as_data({"all": {"hosts": hosts}})))
    (work / "ansible.cfg").touch()
    sockets = work / "ssh"
    settings = {
        # Neither the user's settings nor those of the working directory apply.
        "CONFIG": work / "ansible.cfg",
        "HOME": work / "ansible",
        "SSH_CONTROL_PATH_DIR": sockets,
        "REMOTE_TEMP": "/tmp",
        "PIPELINING": "true",
        "SSH_TRANSFER_METHOD": "piped",
        "PYTHON_INTERPRETER": "python3",
        "FORKS": AT_ONCE,
        "TIMEOUT": CONNECT_S,
        "DISPLAY_OK_HOSTS": "false",
        "DISPLAY_SKIPPED_HOSTS": "false",
        "CALLBACK_RESULT_FORMAT": "yaml",
        "NOCOWS": "true",
    }
    environment = installation.environment() | {f"ANSIBLE_{k}": str(v) for k, v in settings.items()}
    # Those of its own libraries, which no user can act on.
    environment.setdefault("PYTHONWARNINGS", "ignore")
    if not environment.get("LC_ALL", "").lower().endswith(("utf-8", "utf8")):
        environment["LC_ALL"] = "C.UTF-8"
    command = ["setpriv", "--pdeathsig", "TERM", "--", program(), "--inventory", "hosts.json"]
    command.append(str(installation.root() / "hosts/ansible/site.yml"))
    sys.stderr.flush()
    try:
        status = subprocess.call(
            command, cwd=work, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr
        )
        return status == os.EX_OK
    finally:
        for socket in sockets.glob("*"):
            leave = ["ssh", "-F", "none", "-S", str(socket), "-O", "exit", socket.name]
            subprocess.run(leave, stdin=subprocess.DEVNULL, capture_output=True)
