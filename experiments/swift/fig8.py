"""Figure 8: one-sided READ on direct and on shared queue pairs."""

from . import data_plane

PUBLISHED = {"sync": (42.12, 28.25), "async": (46.50, 22.6)}

EXPERIMENT = data_plane.experiment("fig8", "One-sided READ", "5.4.1", "read", PUBLISHED)
