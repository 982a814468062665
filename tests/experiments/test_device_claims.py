"""Every claim that waits for hardware gets a verdict from that hardware's samples."""

import random

import pytest

from offpath import reference
from offpath.results import store
from offpath.results.claims import Claim
from offpath.results.samples import Samples
from offpath.runner import catalogue

RUN = store.Run.open(reference.RUN)
WAITING = {
    id_: texts
    for id_ in RUN.ids
    if (
        texts := [
            it["text"] for it in RUN.result(id_)["claims"] if it["verdict"] == "needs-hardware"
        ]
    )
}
#: The series that only a device adds, each with the stored one that lends it samples.
ADDED = {
    "heteropod/fig12": {"window": "elastic"},
    "nadino/fig6": {"dpu": "host"},
    "nadino/fig9": {"tcp-dpu": "tcp", "comch-event": "event", "comch-poll": "polled"},
    "nadino/fig16": {"engine-dpu": "engine", "fuyao": "spright"},
}


def from_a_device(id_, seed):
    """The stored samples, as if hardware had given them, with each measure moved a little."""
    stored, chance, measures = RUN.samples(id_), random.Random(seed), RUN.result(id_)["measures"]
    added = ADDED.get(id_, {}).items()
    rows = [
        *stored,
        *({**it, "series": new} for new, old in added for it in stored.where(series=old)),
    ]
    return Samples(
        {**row, "fidelity": "hardware"}
        | {
            it: row[it] * chance.uniform(0.5, 2)
            for it in {*measures, "host_cpu"}
            if isinstance(row.get(it), int | float)
        }
        for row in rows
    )


@pytest.mark.parametrize("id_", WAITING)
def test_the_device_s_samples_give_each_a_verdict_that_follows_from_them(id_):
    [experiment] = catalogue.select([id_])
    assert "inventory" in experiment.targets
    assert not experiment.stays_here
    first, second = (
        {it.text: it for it in experiment.judge(from_a_device(id_, seed)) if isinstance(it, Claim)}
        for seed in (1, 2)
    )
    for text in WAITING[id_]:
        assert first[text].verdict != "needs-hardware", text
        assert first[text].measured != second[text].measured, text
