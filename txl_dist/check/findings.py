"""What a check finds on each rank, and which ranks that puts at fault."""

from collections.abc import Callable
from statistics import median_high
from typing import Any, NamedTuple

from txl_dist.cluster.group import Group
from txl_dist.cluster.progress import PROGRESS
from txl_dist.errors import TxlError, as_run_error

SLOW_SHARE = 0.5  # of the median rank's speed


class Finding(NamedTuple):
    """One rank's result."""

    summary: str = ""
    problem: str | None = None
    speed: float | None = None  # in the check's unit


class Report(NamedTuple):
    """All ranks' results of one check."""

    check: str
    summary: str
    faults: list[str]
    warnings: list[str]
    slowest: float | None = None  # the lowest speed of any rank


def alone(check: Callable[..., Finding], *arguments: Any) -> Finding:
    """Runs a check that holds no collective. Any error in it becomes this rank's finding."""
    try:
        with as_run_error("It"):
            return check(*arguments)
    except TxlError as error:
        return Finding(problem=str(error))


def run_check(name: str, check: Callable[[], Finding], group: Group, unit: str = "") -> Report:
    """Call it on all ranks. If one hangs or dies in it, the heartbeat names that rank."""
    PROGRESS.mark(f"the check of {name}")
    own = check()
    findings = dict(zip(group.names, group.gather(own), strict=True))
    faults = [f"{who}: {found.problem}" for who, found in findings.items() if found.problem]
    parts = list(dict.fromkeys(found.summary for found in findings.values() if found.summary))
    warnings = []
    if speeds := {who: found.speed for who, found in findings.items() if found.speed}:
        typical = median_high(speeds.values())
        parts.append(f"median {typical:.3g} {unit}, slowest {min(speeds.values()):.3g}")
        warnings = [
            f"{who} is slow: {speed:.3g} {unit}, against {typical:.3g}"
            for who, speed in speeds.items()
            if speed < SLOW_SHARE * typical
        ]
    return Report(name, "; ".join(parts), faults, warnings, min(speeds.values(), default=None))
