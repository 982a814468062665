"""Runs experiments one after another, into a run directory."""

import errno
import sys
import time
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from offpath import installation
from offpath.base import discovery, prerequisites
from offpath.base.errors import OffpathError, UsageError
from offpath.base.progress import progress
from offpath.lab.disturbance import Watch
from offpath.lab.experiment import Experiment, Lab
from offpath.results import datafile, interference, report, store
from offpath.results.columns import Columns
from offpath.results.samples import Sample, Samples
from offpath.results.store import Run
from offpath.runner import analysis, catalogue, live, provenance, settings, sources, variants
from offpath.targets import Local, Target, Unsupported, Vm

_DISK_IS_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def select(names: Sequence[str], target: type[Target], *, or_vm: bool = False) -> list[Experiment]:
    """The experiments that `names` stand for, less those that cannot run on `target`.

    With `or_vm`, those that need guests stay, and will run on the `vm` target.
    """
    allowed = {target.name, Vm.name} if or_vm else {target.name}
    chosen: dict[str, Experiment] = {}
    for name in dict.fromkeys(names):
        found = catalogue.select([name])
        able = {it.id: it for it in found if not allowed.isdisjoint(it.targets)}
        if not able:
            others = " or ".join(dict.fromkeys(other for it in found for other in it.targets))
            raise UsageError(
                f"{name} cannot run on the {target.name} target, only on {others}; "
                "choose that with --target"
            )
        if taken := [id_ for id_, it in able.items() if chosen.get(id_, it) is not it]:
            raise UsageError(f"{name}: the id {taken[0]} is taken; give it another")
        chosen |= able
    return list(chosen.values())


def _target_for(experiment: Experiment, target: type[Target]) -> type[Target]:
    if target.file and (experiment.stays_here or experiment.fidelity == "simulated"):
        return Local
    needs_guests = Local.name not in experiment.targets and Vm.name in experiment.targets
    return Vm if target is Local and needs_guests else target


def parts_for(experiments: Sequence[Experiment], target: type[Target]) -> list[str]:
    parts = ["stack", "vm"] if target is Vm else ["core"]
    for experiment in experiments:
        parts += prerequisites.parts_with([*experiment.needs, *experiment.needs_here])
        parts += experiment.vm_parts if target is Vm else []
        parts += ["guests"] * (_target_for(experiment, target) is Vm)
    return parts


def run(
    experiments: Sequence[Experiment],
    target: type[Target],
    out: Path | None,
    quick: bool,
    seed: int,
    changes: Mapping[str, Any] = {},
) -> tuple[Path, bool]:
    """Returns the report's path, and whether every experiment ran to its end."""
    prerequisites.provide(*parts_for(experiments, target))
    facts = {
        "target": target.name,
        **({"inventory": str(target.file)} if target.file else {}),
        "quick": quick,
        "seed": seed,
        "settings": dict(changes),
        "parameters": {it.id: settings.apply(it, quick, changes) for it in experiments},
    }
    facts, directory = provenance.now(target) | facts, out or store.new_directory()
    with store.lock(directory):
        return _run_all(Run.create(directory, facts), experiments, target)


def resume(
    directory: Path, experiments: Sequence[Experiment], target: type[Target]
) -> tuple[Path, bool]:
    """Like `run`, for those of `experiments` that the run has not finished well."""
    with store.lock(directory):
        run = Run.open(directory)
        manifest, rest = run.manifest, [it for it in experiments if not run.is_ok(it.id)]
        done = len(experiments) - len(rest)
        print(f"offpath: {done} of {len(experiments)} experiments are done", file=sys.stderr)
        if rest:
            prerequisites.provide(*parts_for(rest, target))
            quick, changes = manifest["quick"], manifest.get("settings", {})
            manifest["parameters"] |= {it.id: settings.apply(it, quick, changes) for it in rest}
            manifest.setdefault("resumed", []).append(now := provenance.now(target))
            for key in ("git_revision", "machine"):
                if now[key] != manifest.get(key):
                    print(f"offpath: the run began with another {key}", file=sys.stderr)
            run.save()
        for experiment in rest:
            run.set_aside(experiment.id)
        return _run_all(run, rest, target)


def _run_all(
    run: Run, experiments: Sequence[Experiment], target: type[Target]
) -> tuple[Path, bool]:
    cure = f"finished experiments are kept, and `--out {run.directory} --resume` runs the rest"
    discovery.announce_run(run.directory)
    try:
        with closing(live.Stream(run)) as stream:
            for experiment in experiments:
                result = _run_one(experiment, target, run, stream)
                store.write_json(run.directory / experiment.id / store.RESULT, result)
                (run.directory / experiment.id / store.UNDER_WAY).unlink(missing_ok=True)
                stream.result(result)
                _summarise(result)
                report.write(run)
        return report.write(run), all(run.is_ok(experiment.id) for experiment in experiments)
    except OSError as error:
        raise OffpathError(f"cannot write the run: {error.strerror}; {cure}") from error
    except KeyboardInterrupt:
        print(f"offpath: interrupted; {cure}", file=sys.stderr)
        raise


def _streamed(
    experiment: Experiment, lab: Lab, stream: live.Stream, result: dict[str, Any]
) -> Generator[Sample, None, None]:
    columns = None
    for sample in lab.watch.over(lab.target, variants.measure(experiment, lab)):
        if columns is None:
            columns = Columns.of(sample, [*experiment.axes, *lab.swept], experiment.measures)
            result |= {"columns": list(sample), "axes": columns.axes, "measures": columns.measures}
            labels = {**experiment.axes, **experiment.measures}
            store.write_json(
                lab.target.logs.with_name(store.UNDER_WAY), result | {"labels": labels}
            )
        yield sample
        stream.sample(experiment.id, columns, sample)


def _run_one(
    experiment: Experiment, target: type[Target], run: Run, stream: live.Stream
) -> dict[str, Any]:
    folder = run.directory / experiment.id
    (folder / "logs").mkdir(parents=True)
    began = time.monotonic()
    target = _target_for(experiment, target)
    result: dict[str, Any] = {
        "id": experiment.id,
        "status": "ok",
        "target": target.name,
        "fidelity": experiment.fidelity or target.fidelity,
        "claims": [],
        "title": experiment.title,
        "source": experiment.source,
        "link": experiment.link,
        "revision": experiment.revision,
        "disturbed": False,
        "method": experiment.method,
        "missing": dict(experiment.missing),
    }

    def also_streamed(show: Callable[[int, int], None]) -> Callable[[int, int], None]:
        def update(done: int, total: int) -> None:
            show(done, total)
            stream.progress(experiment.id, done / max(total, 1))

        return update

    watch = Watch()
    try:
        with sources.kept(experiment.files, folder), target(folder / "logs") as session:
            session.is_users = bool(experiment.files)
            if absent := [program for program in experiment.needs if not session.has(program)]:
                cure = "run `offpath deploy --workloads`" if target.file else "see `offpath doctor`"
                raise Unsupported(f"it needs {' and '.join(absent)}; {cure}")
            if absent := [it for it in experiment.needs_here if not installation.which(it)]:
                raise Unsupported(f"it needs {' and '.join(absent)} here; see `offpath doctor`")
            parameters, seed = run.manifest["parameters"][experiment.id], run.manifest["seed"]
            with progress(experiment.id) as show:
                lab = Lab(
                    session, parameters, seed, also_streamed(show), result["missing"], watch=watch
                )
                with closing(_streamed(experiment, lab, stream, result)) as taken:
                    datafile.record(folder / store.DATA, taken)
            result["fidelity"] = experiment.fidelity or session.fidelity
            result["machines"] = sorted(session.machines)
        # A model's results do not depend on how long it took to compute them.
        result["disturbed"] = watch.is_disturbed() and result["fidelity"] != "simulated"
        result["interference"] = watch.shares()
        # From the stored samples, so that all that is shown can be derived from them again.
        samples = Samples(datafile.read(folder / store.DATA))
        result["samples_taken"] = len(samples)
        result |= analysis.analyse(
            experiment, samples, run, Columns(result["axes"], result["measures"])
        )
        lacks_device = any(it["verdict"] == "needs-hardware" for it in result["claims"])
        if result["fidelity"] == "hardware" and lacks_device:
            result["fidelity"] = "software"
    except Unsupported as lack:
        return {**result, "status": "skipped", "reason": str(lack)}
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
            raise
        store.write_text(folder / "logs/error.log", traceback.format_exc())
        reason = str(error) if isinstance(error, OffpathError) else repr(error)
        result |= {"status": "failed", "reason": reason}
    return {**result, "seconds": round(time.monotonic() - began, 1)}


def _summarise(result: dict[str, Any]) -> None:
    lines = [f"{result['id']}: {result['status']}"]
    if "reason" in result:
        lines[0] += f": {result['reason']}"
    if result.get("failed_requests"):
        lines.append(f"  {result['failed_requests']} requests failed and are not counted as served")
    if result["disturbed"]:
        lines.append(f"  disturbed: {interference.describe(result['interference'])}")
    for claim in result["claims"]:
        lines.append(f"  {claim['verdict']:15}{claim['text']}")
        lines.append(f"  {'':15}paper: {claim['paper']}; here: {claim['measured']}")
    for check in result.get("checks", []):
        if check["holds"] is False:
            lines.append(f"  {'check fails':15}{check['text']}: {check['measured']}")
    print("\n".join(lines), file=sys.stderr, flush=True)
