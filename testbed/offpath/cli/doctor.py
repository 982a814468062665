"""`offpath doctor` and `setup`: what this machine can run, and how to get the rest."""

import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

from offpath import apps, installation
from offpath.base import prerequisites
from offpath.base.errors import OffpathError
from offpath.cli.conventions import AsJson, print_json, print_table

#: What `offpathd probe` tries, by its key: the check's name, and what works if it passes.
BACK_ENDS = {
    "verbs": ("RDMA", 'a device has an active port, so `fabric = "verbs"` runs here'),
    "sk_msg": ("SK_MSG", '`channel = "sk-msg"` runs here'),
    "doca": ("DOCA", "the Comch channels, DMA and DOCA's keys run here"),
    "alias_keys": ("alias keys", '`fabric = "doca"` needs no DOCA here'),
    "fstack": ("F-Stack", "a gateway with `[gateway.fstack]` runs here"),
}


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    cure: str = ""


def _either(name: str, ok: bool, good: str, bad: str, cure: str) -> Check:
    return Check(name, True, good) if ok else Check(name, False, bad, cure)


def _stack() -> Iterator[Check]:
    try:
        isolation, obstacles = apps.ask("isolation"), apps.ask("probe")
    except OffpathError as error:
        yield Check("stack", False, str(error), "run ./offpath from a checkout, or use Nix")
        return
    yield Check("stack", True, installation.offpathd())
    yield _either(
        "memory isolation",
        isolation["memory"],
        "Landlock keeps each function out of every other process",
        "the kernel cannot enforce it: without Landlock, a function can reach another's memory"
        " by seizing that process before it attaches",
        "boot Linux 5.13 or later with Landlock in its lsm= list, or run only tenants you trust",
    )
    yield _either(
        "signal isolation",
        isolation["signals"],
        "functions cannot signal other processes",
        "the kernel cannot enforce it: a function can stop or kill any process of this user",
        "boot Linux 6.12 or later with Landlock",
    )
    yield _either(
        "tenant isolation",
        isolation["obstacle"] is None,
        "tenants are kept from each other's files and processes",
        f"the kernel cannot enforce it: {isolation['obstacle']}",
        "allow user namespaces on Linux 6.12 or later with Landlock, or set"
        " `tenants_trust_each_other` in an app that has several",
    )
    for key, (name, good) in BACK_ENDS.items():
        cause, _, cure = (obstacles[key] or "").partition("; ")
        yield _either(name, obstacles[key] is None, good, cause, cure)


def _vm() -> Check:
    from offpath.targets.vm import accelerator, hardware, image

    try:
        for architecture in hardware.QEMU:
            hardware.qemu(architecture)
            image.Image.find(architecture).check_binaries()
        speed = {"kvm": "run under KVM", "tcg": "are emulated too"}[accelerator.choose()]
    except OffpathError as error:
        cause, _, cure = str(error).partition("; ")
        return Check("vm target", False, cause, cure)
    return Check("vm target", True, f"Soft-RoCE and emulated arm64 DPUs; the x86 guests {speed}")


def _grafana() -> Iterator[Check]:
    from offpath.dashboard import grafana

    try:
        yield Check("Grafana", True, str(grafana.Grafana.find().program))
    except OffpathError as error:
        yield Check("Grafana", False, str(error).partition("; ")[0], grafana.CURE)


def _free_huge_pages() -> int:
    file = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages")
    return int(file.read_text()) if file.exists() else 0


def examine() -> list[Check]:
    checks = [*_stack(), _vm(), *_grafana()]
    for name, part in prerequisites.table().items():
        missing, cure = f"missing, for {part['for']}", f"run `offpath setup {name}`"
        for program in part.get("programs", []):
            found = installation.which(program)
            checks.append(_either(program, bool(found), found or "", missing, cure))
    cores, huge = len(os.sched_getaffinity(0)), _free_huge_pages()
    return [
        *checks,
        _either(
            "cores",
            cores > 1,
            f"{cores} usable",
            "one, so the round-trip benchmark cannot run",
            "use a machine with two or more",
        ),
        _either(
            "huge pages",
            huge > 0,
            f"{huge} free; pools that fit use them",
            "none free, so pools use ordinary pages",
            "optional: sudo sysctl vm.nr_hugepages=128",
        ),
    ]


def setup(
    parts: Annotated[list[str], typer.Argument(help="Such as containers, clang or dpdk.")],
) -> None:
    """Fetch or build prerequisites ahead of their use."""
    prerequisites.set_up([it.lower() for it in parts])


def _examine_cluster(inventory: Path, out: Path, as_json: bool) -> None:
    from offpath.doctor.examination import Examination
    from offpath.doctor.findings import Finding
    from offpath.targets import Remote

    def tell(it: Finding) -> None:
        text = f"{it.machine}: {it.check}: {it.detail}" + (f"\ncure: {it.cure}" if it.cure else "")
        print(
            f"{it.state:7}" + text.replace("\n", "\n       "),
            file=sys.stderr if as_json else None,
            flush=True,
        )

    examination = Examination(Remote.of(inventory), tell)
    examination.run()
    out.write_text(examination.as_json(), encoding="utf-8")
    print(examination.as_json() if as_json else f"offpath: the findings are in {out}\n", end="")
    raise typer.Exit(1 if examination.has_failed else 0)


def doctor(
    as_json: AsJson = False,
    target: Annotated[
        Path | None,
        typer.Option(metavar="INVENTORY", help="Try its machines instead.", readable=False),
    ] = None,
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="Where --target writes its findings.", readable=False),
    ] = Path("offpath-doctor.json"),
) -> None:
    """Show what this machine or a cluster can run, and how to get the rest."""
    prerequisites.provide("core")
    if target:
        _examine_cluster(target, out, as_json)
    checks = examine()
    if as_json:
        print_json({"checks": [asdict(check) for check in checks]})
        return
    rows = [(it.name, "yes" if it.ok else "no", f"{it.detail}\n{it.cure}".strip()) for it in checks]
    print_table(["check", "ok", "detail"], rows)
