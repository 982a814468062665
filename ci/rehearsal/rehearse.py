"""The second half of ci/check-apps, whose folder it takes."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from store import ELSEWHERE, Store

from bfb_files import stand_in_base, stand_in_kernel
from rshim_mock import MockRshim

#: One of each paper. Swift's boots guests, and λ-NIC's packs its own Python into a container.
EXPERIMENTS = ["nadino/fig13", "heteropod/fig12", "osmosis/fig4", "swift/fig7", "lambda-nic/table4"]
UNREACHABLE = """\
[nodes.one]
address = "127.0.0.1"
ssh_port = 1
fabric = { address = "192.0.2.1/24" }
"""


def rehearse(work: Path, home: Path) -> None:
    derivations = json.loads((work / "derivations.json").read_text())
    store = Store(work / "store", work, derivations)
    store.fill()

    def run(app: str, *arguments: str, status: int = 0) -> str:
        print(f"nix run .#{app} -- {' '.join(arguments)}", file=sys.stderr, flush=True)
        places = [str(it) for pair in ELSEWHERE.items() for it in pair]
        enter = [str(Path(__file__).with_name("enter")), str(store.at("/nix/store")), str(home)]
        command = ["unshare", "--mount", *enter, *places, "--", derivations["apps"][app]["program"]]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        said = done.stdout + done.stderr
        assert done.returncode == status, said
        assert not re.search(r"\bapt\b|ci/setup", said), said
        return said

    run("default", "doctor")
    run("default", "setup", "vm", status=1)
    run("dashboard", "--export", "dashboards")
    (home / "lab.toml").write_text(UNREACHABLE)
    assert "cannot reach one" in run("deploy", "lab.toml", status=1)

    stand_in_base(home / "base")
    (home / "Image").write_bytes(stand_in_kernel())
    pack = "bfb pack --base base --kernel Image --initrd Image --device bf2 --out dpu.bfb"
    run("default", *pack.split())
    with MockRshim(home / "rshim") as card:
        assert "is up" in run("flash", "dpu.bfb", "--rshim", "rshim", "--yes")
        assert card.received == (home / "dpu.bfb").read_bytes()

    for experiment in EXPERIMENTS:
        out = experiment.replace("/", "-")
        run("experiments", experiment, "--quick", "--out", out)
        assert json.loads((home / out / experiment / "result.json").read_text())["status"] == "ok"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="offpath-rehearsal-") as folder:
        (user := Path(folder, "home")).mkdir()
        shutil.chown(user, 65534, 65534)
        rehearse(Path(sys.argv[1]), user)
