"""`offpath bfb pack` for image builds, which have none of the command line's dependencies."""

import argparse
import sys
from pathlib import Path

from offpath.base.errors import OffpathError
from offpath.provision.bfb import installer
from offpath.provision.bfb.pack import pack

parser = argparse.ArgumentParser(prog="python -m offpath.bfb", description=__doc__)
command = parser.add_subparsers(required=True).add_parser("pack")
for flags in (["--base"], ["--kernel"], ["--initrd"], ["--out", "-o"]):
    command.add_argument(*flags, type=Path, required=True)
command.add_argument("--device", required=True)
command.add_argument("--cmdline")
command.add_argument("--install", action="store_true")
command.add_argument("--disk")
options = vars(parser.parse_args())

try:
    disk = installer.chosen(options.pop("install"), options.pop("disk"))
    pack(**options, install=disk)
except (OffpathError, OSError) as error:
    print(f"offpath: {error}", file=sys.stderr)
    sys.exit(getattr(error, "exit_code", 1))
