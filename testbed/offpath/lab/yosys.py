"""Counts the gates of a SystemVerilog design."""

import re
from pathlib import Path

from offpath.base.errors import OffpathError
from offpath.targets import Target

NAND_TRANSISTORS = 4
#: A large design on a busy machine takes longer than a target waits by default.
TIME_LIMIT_S = 900


class Design:
    def __init__(self, target: Target, folder: Path, top: str) -> None:
        self._target, self._top = target, top
        files = sorted(folder.glob("*.sv"))
        if not files:
            raise OffpathError(f"there is no SystemVerilog in {folder}; check OFFPATH_ROOT")
        self._file = target.write(f"{top}.sv", "\n".join(it.read_text() for it in files))

    def gates(self, **parameters: int) -> float:
        """In two-input NAND gates. It is not flattened, so a repeated module is mapped once."""
        settings = " ".join(f"-set {name} {value}" for name, value in parameters.items())
        steps = [
            f'read_verilog -sv "{self._file}"',
            f"chparam {settings} {self._top}",
            f"synth -top {self._top} -noabc",
            # Yosys knows the size of only the plainest flip-flop.
            "dffunmap",
            "abc -g cmos2",
            "opt_clean",
            "stat -tech cmos",
        ]
        output = self._target.run(["yosys", "-p", "; ".join(steps)], interrupt_after=TIME_LIMIT_S)
        # The last is the whole hierarchy's. A `+` means that some cells are not counted.
        counts = re.findall(r"Estimated number of transistors: *(\S+)", output)
        if not counts or not counts[-1].isdigit():
            raise OffpathError(
                f"yosys has not counted every cell; it ended with:\n{output[-1000:]}"
            )
        return int(counts[-1]) / NAND_TRANSISTORS
