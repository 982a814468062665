"""The stand-in for a BlueField in bluefield/, and Rust tests that are run against it."""

import json
import subprocess

from harness import ROOT

SOURCES = ROOT / "tests/support/bluefield"
#: The card as its host sees it.
HOST_PCI = "0000:81:00.0"


class Card:
    def __init__(self, folder):
        self.folder, self.library = folder, folder / "libcard.so"
        (folder / "doca").mkdir(parents=True)
        flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Wextra", "-Werror", "-Wl,-Bsymbolic"]
        command = ["cc", *flags, *SOURCES.glob("*.c"), "-libverbs", "-o", self.library]
        subprocess.run(command, check=True)
        for name in ("common", "comch", "dma"):
            (folder / f"doca/libdoca_{name}.so.2").symlink_to(self.library)
        self._log = folder / "log"

    def environment(self, side, *, doca=True, alias_keys=True):
        variables = {"LD_PRELOAD": self.library, "CARD_SIDE": side, "CARD_LOG": self._log}
        variables |= {"LD_LIBRARY_PATH": self.folder / "doca"} if doca else {}
        variables |= {"CARD_ALIAS_KEYS": 1} if alias_keys else {}
        return {name: str(value) for name, value in variables.items()}

    def used(self):
        """The features that have been used, and any misuse."""
        return set(self._log.read_text().splitlines()) if self._log.exists() else set()


def rust_tests(*packages):
    """Their test programs."""
    build = ["cargo", "test", "--locked", "--no-run", "--message-format=json"]
    build += [f"--package={package}" for package in packages]
    messages = map(json.loads, subprocess.check_output(build, cwd=ROOT).splitlines())
    return [it["executable"] for it in messages if it.get("executable")]
