"""An app whose parts run on several machines, seen as one."""

import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from offpath.base.errors import OffpathError, UsageError

#: Runs `offpathd` with these arguments beside one part. Returns its exit status and its output.
Ask = Callable[[Sequence[str]], tuple[int, str]]

#: How long a machine gets to answer for its part. One that is rebooting does not.
ANSWER_S = 20.0


def _merged_pools(reports: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A host knows how many of a pool's buffers are taken, and its DPU how many are posted."""
    pools: dict[tuple[str, str], dict[str, Any]] = {}
    for pool in (pool for report in reports for pool in report["pools"]):
        merged = pools.setdefault((pool["node"], pool["tenant"]), pool)
        merged |= {key: value for key, value in pool.items() if value is not None}
        if merged["taken"] is not None and merged["posted"] is not None:
            merged["in_use"] = max(0, merged["taken"] - merged["posted"])
    return list(pools.values())


def ask_all(parts: Mapping[str, Ask], *arguments: str) -> dict[str, tuple[int, str]]:
    def ask(part: Ask) -> tuple[int, str]:
        try:
            code, text = part(arguments)
        except OffpathError as error:
            return 1, str(error)
        return code, text.removeprefix("offpath: ").strip() if code else text

    with ThreadPoolExecutor(len(parts)) as threads:
        return dict(zip(parts, threads.map(ask, parts.values()), strict=True))


def reports(parts: Mapping[str, Ask]) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """The status of each part that gives one, and why the others do not."""
    answers = ask_all(parts, "status").items()
    return (
        {name: json.loads(text) for name, (code, text) in answers if code == 0},
        {name: text for name, (code, text) in answers if code != 0},
    )


def status(parts: Mapping[str, Ask], label: str) -> dict[str, Any]:
    """As `offpathd status`, over every part that answers. The others are in `silent`.

    Each process has its part's name under `label`, and its `pid` is the one there.
    """
    found, silent = reports(parts)

    def any_of(key: str) -> Any:
        return next(filter(None, (report.get(key) for report in found.values())), None)

    return {
        "url": any_of("url"),
        "ready": sum(report["ready"] for report in found.values()) == len(parts),
        "processes": [
            {**process, label: name}
            for name, report in found.items()
            for process in report["processes"]
        ],
        "pools": _merged_pools(list(found.values())),
        "weights": {k: v for report in found.values() for k, v in report["weights"].items()},
        "gateway": any_of("gateway"),
        "elastic": [it for report in found.values() for it in report.get("elastic", [])],
        "silent": silent,
    }


def gather(parts: Mapping[str, Ask], *arguments: str) -> dict[str, Any]:
    """The JSON of each part that answers."""
    return {
        name: json.loads(text)
        for name, (code, text) in ask_all(parts, *arguments).items()
        if code == 0
    }


def set_weight(parts: Mapping[str, Ask], tenant: str, weight: int) -> None:
    answers = ask_all(parts, "weight", "--", tenant, str(weight))
    for code, text in answers.values():
        if code == UsageError.exit_code:
            raise UsageError(text)
    for name, (code, text) in answers.items():
        if code != 0:
            raise OffpathError(f"{name} kept the old weight ({text}); try again")


def reload(
    parts: Mapping[str, Ask], undo: Callable[[], None], functions: Sequence[str] = ()
) -> None:
    """Has each part read its manifest again. If one refuses, `undo` puts the old manifest back."""
    answers = ask_all(parts, "reload", "--", *functions).values()
    if failures := [answer for answer in answers if answer[0] != 0]:
        undo()
        ask_all(parts, "reload")
        code, cause = failures[0]
        raise (UsageError if code == UsageError.exit_code else OffpathError)(cause)
