"""Figure 10: two-sided SEND and RECEIVE on direct and on shared queue pairs."""

from . import data_plane

PUBLISHED = {"sync": (36.55, 37.21), "async": (30.56, 18.55)}

ECHO = """\
A request is a send and the receipt of its echo. One thread of the peer echoes for all, and sleeps \
when idle, which adds the same time to both series and so draws the ratios towards 1."""

EXPERIMENT = data_plane.experiment("fig10", "Two-sided SEND", "5.4.2", "send", PUBLISHED, ECHO)
