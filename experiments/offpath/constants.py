"""Which of OSMOSIS's verdicts depend on a constant that no RTL could give."""

from collections.abc import Iterator
from dataclasses import replace

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results.claims import Claim
from offpath.results.samples import Sample, Samples

from ..osmosis import fig3, fig4, fig5, fig7, fig9, fig10, fig11, fig12, fig13

FIGURES = [it.EXPERIMENT for it in (fig3, fig4, fig5, fig7, fig9, fig10, fig11, fig12, fig13)]
AS_IT_IS = "the defaults"

METHOD = """\
The NIC model's constants are measured on PsPIN's RTL, but for two. The authors' simulation has a \
host that answers at once, where the paper gives PCIe 500 to 3,000 cycles. And its scheduler is \
software that takes no time, where the paper's takes 5. For each other value of those two, every \
figure of OSMOSIS that runs on the model is measured as with --quick, on the same traffic, and \
judged. Nothing here varies by chance, so there is one repeat."""


def _claims(lab: Lab, hardware: dict[str, int]) -> Iterator[tuple[str, Claim]]:
    for figure in (it for it in FIGURES if it.id in lab.parameters["figures"]):
        parameters = figure.parameters_for(quick=True) | {"nic": hardware}
        own = replace(lab, parameters=parameters, swept=set(), on_progress=lambda *_: None)
        for found in figure.judge(Samples(figure.measure(own))):
            if isinstance(found, Claim):
                yield f"{figure.id}: {found.text}", found


def measure(lab: Lab) -> Iterator[Sample]:
    settings: dict[str, dict[str, int]] = {AS_IT_IS: {}}
    for key in ("host_cycles", "decision_cycles"):
        settings |= {f"{key} = {it}": {key: it} for it in lab.parameters[key]}
    usual = dict(_claims(lab, {}))
    for point in lab.sweep(series=settings):
        hardware = settings[point["series"]]
        found = dict(_claims(lab, hardware)) if hardware else usual
        changed = [
            f"{text} (was {usual[text].verdict}, now {it.verdict} at {it.measured})"
            for text, it in found.items()
            if it.verdict != usual[text].verdict
        ]
        reproduced = sum(it.verdict == "reproduced" for it in found.values())
        yield point | {
            "reproduced": reproduced,
            "changed": len(changed),
            "which": "\n".join(changed) or "none",
        }


def tabulate(samples: Samples) -> Table:
    rows = [[it["series"], line] for it in samples for line in it["which"].splitlines()]
    return Table("The verdicts that change", ["With", "Claim"], sorted(rows))


EXPERIMENT = Experiment(
    id="offpath/constants",
    title="OSMOSIS's verdicts under other values of the model's assumed constants",
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={
        "figures": [it.id for it in FIGURES],
        "host_cycles": [500, 3000],
        "decision_cycles": [0, 50],
        "repeats": 1,
    },
    quick={"figures": ["osmosis/fig3", "osmosis/fig9", "osmosis/fig11"]},
    measures={"changed": "Verdicts that change", "reproduced": "Claims reproduced"},
    measure=measure,
    tabulate=tabulate,
)
