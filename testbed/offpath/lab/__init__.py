"""What an experiment is written with. `docs/experiments.md` walks through one."""

from offpath.lab.experiment import Experiment, Lab, Table, afresh

__all__ = ["Experiment", "Lab", "Table", "afresh"]
