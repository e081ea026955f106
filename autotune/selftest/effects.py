"""Counts each knob's intended effect in a trial. A tiny job's speed says little, so it is not judged."""

import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from autotune.records.protocol import RankReport
from autotune.records.result import Result
from autotune.trials.files import TRACE_FILE
from autotune.units import GIB, format_gib


class Run(NamedTuple):
    reports: tuple[RankReport, ...]
    folder: Path
    result: Result
    predicted: Result

    def starts(self, *words: str) -> list[float]:
        """Returns when rank 0 began each profiled operator that has all of `words` in its name."""
        trace = gzip.decompress((self.folder / TRACE_FILE).read_bytes()).decode(errors="replace")
        events: list[dict[str, Any]] = json.loads(trace, strict=False)["traceEvents"]
        operators = (event for event in events if event.get("cat") == "cpu_op")
        return [event["ts"] for event in operators if all(word in event["name"] for word in words)]


class Effect(NamedTuple):
    claim: str
    figure: Callable[[Run], float]
    rises: bool = False
    spell: Callable[[float], str] = "{:.0f}".format

    def judge(self, off: Run, on: Run) -> tuple[bool, str]:
        before, after = self.figure(off), self.figure(on)
        shown = after > before if self.rises else after < before
        return shown, f"{self.claim}: {self.spell(before)} to {self.spell(after)}"


def _size(count: float) -> str:
    return format_gib(count / GIB)


def _peaks(run: Run) -> list[int]:
    return [report.peak_allocated_bytes or 0 for report in run.reports]


def _before_backward(collective: str, last: bool) -> Callable[[Run], float]:
    def count(run: Run) -> float:
        passes = run.starts("Backward")
        return sum(start < (max if last else min)(passes) for start in run.starts("c10d::", collective))

    return count


def calls(collective: str, *, rises: bool) -> Effect:
    claim = f"{'more' if rises else 'fewer'} {collective} calls"
    return Effect(claim, lambda run: run.reports[0].collectives.get(collective, 0), rises)


LESS_MEMORY = Effect("less memory", lambda run: max(_peaks(run)), spell=_size)
LIGHTER_FIRST_STAGE = Effect("a lighter first stage", lambda run: _peaks(run)[0], spell=_size)
LIGHTER_LAST_STAGE = Effect("a lighter last stage", lambda run: _peaks(run)[-1], spell=_size)
FEWER_PASSES = Effect("fewer backward operators", lambda run: len(run.starts("Backward")))
FEWER_SCALINGS = Effect("fewer in-place scalings", lambda run: len(run.starts("aten::mul_")))
EARLY_REDUCTIONS = Effect("reductions in the backward pass", _before_backward("reduce_scatter", True), True)
EARLY_GATHERS = Effect("gathers in the forward pass", _before_backward("allgather", False), True)
