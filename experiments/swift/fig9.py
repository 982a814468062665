"""Figure 9: one-sided WRITE on direct and on shared queue pairs."""

from . import data_plane

PUBLISHED = {"sync": (34.11, 30.26), "async": (40.76, 21.94)}

EXPERIMENT = data_plane.experiment("fig9", "One-sided WRITE", "5.4.1", "write", PUBLISHED)
