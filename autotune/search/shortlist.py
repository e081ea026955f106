"""The sampler for confirming a projected study: it tries the best few, and more only after a surprise."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from autotune.knobs.arrays import Rows
from autotune.records.result import Point, Result
from autotune.search.beliefs import Learner, fitted
from autotune.search.sampler import GuidedSampler, Proposal
from autotune.space.candidates import Candidates

SHORTLIST = 3
# A config that trails the projected best by this much more than its error band cannot win at full size.
HOPELESSLY_SLOW = 0.05


class ShortlistSampler(GuidedSampler):
    def __init__(self, candidates: Candidates, projected: Sequence[Point], *, goes_on: bool) -> None:
        rows = {candidates.table.find(point.config): point.result for point in projected}
        results = {row: result for row, result in rows.items() if row is not None}
        super().__init__(_corrected(candidates, results), speed_only=not goes_on)
        self._order = _best_first(candidates, results, self._learner.partition)
        self._projected = results

    def choose(self, results: Mapping[int, Result], pending: Rows, untried: Rows) -> Proposal:
        """A config that fails at full size makes room for the next. A surprising speed reopens the search."""
        alive = [row for row in self._order if row not in results or fitted(self.candidates, results[row])]
        if waiting := [row for row in alive[:SHORTLIST] if row not in results and row not in pending]:
            return Proposal(waiting[0])
        if not self._speed_only or not alive or any(self._surprises(*each) for each in results.items()):
            return super().choose(results, pending, untried)
        return Proposal(int(untried[0]), promising=False)

    def _surprises(self, row: int, result: Result) -> bool:
        expected = self._projected.get(row)
        if not (expected and expected.projection and result.ok):
            return False
        return abs(result.speed / expected.speed - 1) > expected.projection.speed_band


def _best_first(candidates: Candidates, results: Mapping[int, Result], partition: Rows) -> list[int]:
    """Ranks the best config of each partition first, since partitions scale differently."""
    rows = [row for row, result in results.items() if candidates.budget.admits(result)]
    rows.sort(key=lambda row: -results[row].speed)

    def may_win(result: Result) -> bool:
        band = result.projection.speed_band if result.projection else 0
        return result.speed * (1 + band + HOPELESSLY_SLOW) >= results[rows[0]].speed

    rows = [row for row in rows if may_win(results[row])]
    firsts = {partition[row]: row for row in reversed(rows)}.values()
    return sorted(rows, key=lambda row: row not in firsts)


def _corrected(candidates: Candidates, results: Mapping[int, Result]) -> Candidates:
    """Returns the candidates with their predictions corrected by the projected trials."""
    beliefs, rows = Learner(candidates).beliefs(results), np.arange(len(candidates.table))
    speed = candidates.speed * np.exp(beliefs.speed.mean(rows))
    return replace(candidates, speed=speed, memory=candidates.memory * np.exp(beliefs.memory.mean(rows)))
