"""Walks fast configs back toward their baselines, and drops each difference that does not earn its place.

One step gives some knobs the baseline's values: one knob, two, or a whole group such as the layout. A knob
whose value then becomes illegal follows them, so optimizer offload takes its fraction and its overlap along.

Which steps fit depends on the memory limit. So a walk covers a range of limits, and splits where they lead to
different steps. That way one pass over a table answers every budget.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.knobs.arrays import Floats, Mask, Rows
from autotune.knobs.config import KNOBS, Config, knobs_in
from autotune.knobs.table import ConfigTable
from autotune.space.candidates import Candidates
from autotune.space.legal import offers_own_value
from autotune.space.preferences import risky_features
from autotune.space.rules import ExtraRules
from autotune.space.space import Space

# A difference from the baseline is dropped if that costs less than this fraction of the speed.
LEAST_GAIN = 0.01
# All the drops together cost at most this fraction, however noisy the machine.
MOST_CONCEDED = 0.05
_GROUPS = (("layout",), ("layout", "passes"), ("passes",), ("optimizer",))

Codes = NDArray[np.integer]  # a line for each config, which has the index of each knob's value


class ByLimit(NamedTuple):
    """Each config is the answer from its limit on GPU memory, in GiB, up to the next config's."""

    limits: Floats
    configs: Candidates


class _Walk(NamedTuple):
    least_gib: float
    below_gib: float
    start: int
    codes: Codes
    figures: Floats  # speed, GPU memory, host memory and hurdle


@dataclass(frozen=True, kw_only=True)
class Simplifier:
    space: Space
    rules: ExtraRules
    # The factor by which each config must be faster than one without its doubtful features.
    hurdle: Callable[[ConfigTable], Floats]
    allowed: Callable[[ConfigTable], Mask]  # any conditions beside the space and the memory budgets
    least_gain: float = LEAST_GAIN
    most_conceded: float = MOST_CONCEDED

    def simplify(self, starts: ByLimit, baselines: ConfigTable, below_gib: float) -> ByLimit:
        """Walks each start toward the same row of `baselines`. The last one's range ends at `below_gib`."""
        fastest, count = starts.configs, len(starts.limits)
        default = ConfigTable.of(baselines.job, baselines.software, [Config()])
        coding = _Coding(ConfigTable.concatenate([fastest.table, baselines, default]))
        goals, default_codes = coding.codes[count:-1], coding.codes[-1]
        ends, figures = [*starts.limits[1:], below_gib], self._figures(fastest)
        walks = [_Walk(starts.limits[n], ends[n], n, coding.codes[n], figures[n]) for n in range(count)]
        finished: list[_Walk] = []
        while walks:
            here = np.array([walk.codes for walk in walks])
            origin = np.array([walk.start for walk in walks])
            parents, steps = _steps(coding, here, goals[origin])
            parents, steps = self._in_space(coding, parents, steps, goals[origin], default_codes)
            found = Candidates.predict(coding.table(steps), fastest.budget)
            after, before = self._figures(found), np.array([walk.figures for walk in walks])[parents]
            left = (steps != goals[origin[parents]]).sum(axis=1)
            eased = after[:, 3] / before[:, 3]
            worthwhile = (
                (left < (here != goals[origin]).sum(axis=1)[parents])
                & (eased <= 1)
                & (found.speed > before[:, 0] * np.minimum(1 - self.least_gain, eased))
                & (found.speed >= fastest.speed[origin[parents]] * (1 - self.most_conceded))
                & found.host_fits
            )
            rows = np.flatnonzero(worthwhile)
            rows = rows[self.allowed(found.table.take(rows))] if len(rows) else rows
            # Risky features go first, before other drops use up the memory or the speed that they need.
            risks = (risky_features(found.table) & ~risky_features(baselines)[:, origin[parents]]).sum(axis=0)
            rows = rows[np.lexsort((-found.speed[rows].round(6), left[rows], risks[rows]))]
            walking, walks = walks, []
            for number, walk in enumerate(walking):
                # The best step serves every limit that it fits. Tighter limits get the next best, or none.
                end = walk.below_gib
                for row in rows[parents[rows] == number]:
                    if (least := max(walk.least_gib, found.memory[row])) < end:
                        walks.append(_Walk(least, end, walk.start, steps[row], after[row]))
                        end = least
                if walk.least_gib < end:
                    finished.append(walk)
        finished.sort(key=lambda walk: walk.least_gib)
        table = coding.table(np.array([walk.codes for walk in finished]))
        speed, memory, host_memory, _ = np.transpose([walk.figures for walk in finished])
        limits = np.array([walk.least_gib for walk in finished])
        return ByLimit(
            limits, replace(fastest, table=table, speed=speed, memory=memory, host_memory=host_memory)
        )

    def _figures(self, configs: Candidates) -> Floats:
        return np.column_stack(
            [configs.speed, configs.memory, configs.host_memory, self.hurdle(configs.table)]
        )

    def _in_space(
        self, coding: "_Coding", parents: Rows, steps: Codes, goals: Codes, default: Codes
    ) -> tuple[Rows, Codes]:
        """Replaces each illegal value by the baseline's, or else the default. It drops what stays illegal."""
        table = coding.table(steps)
        for knob in knobs_in():
            if not len(steps) or (legal := offers_own_value(table, knob, self.space, self.rules)).all():
                continue
            if knob.name in coding.names:
                column = coding.names.index(knob.name)
                for values in (goals[parents, column], np.full(len(steps), default[column])):
                    if len(rows := np.flatnonzero(~legal & (steps[:, column] != values))):
                        steps[rows, column] = values[rows]
                        legal[rows] = offers_own_value(
                            coding.table(steps[rows]), knob, self.space, self.rules
                        )
            parents, steps = parents[legal], steps[legal]
            table = coding.table(steps)
        return parents, steps


class _Coding:
    """Holds a table's configs as one matrix, in which values are easy to copy from one config to another."""

    def __init__(self, table: ConfigTable) -> None:
        self._table = table
        self.names = [name for name in KNOBS if len(np.unique(table.columns[name].codes)) > 1]
        self.codes = np.zeros((len(table), len(self.names)), np.uint16)
        for number, name in enumerate(self.names):
            self.codes[:, number] = table.columns[name].codes
        for name in KNOBS:
            self._table = self._table.without_unused(name) if name not in self.names else self._table

    def table(self, codes: Codes) -> ConfigTable:
        table = self._table.take(np.zeros(len(codes), np.intp))
        for name, column in zip(self.names, codes.T, strict=True):
            table = table.with_column(name, table.columns[name].values, column)
        return table


def _steps(coding: _Coding, here: Codes, goals: Codes) -> tuple[Rows, Codes]:
    """Returns the configs that are one step nearer their goals, and the line that each came from."""
    groups = [[KNOBS[name].group in group for name in coding.names] for group in _GROUPS]
    one = np.eye(len(coding.names), dtype=bool)
    moves = []
    for differs in here != goals:
        first, second = np.array([*combinations(np.flatnonzero(differs), 2)], np.intp).reshape(-1, 2).T
        moves.append(
            np.vstack([one[differs], one[first] | one[second], differs & np.array(groups, bool), differs])
        )
    parents = np.repeat(np.arange(len(here)), list(map(len, moves)))
    return parents, np.where(np.vstack(moves), goals[parents], here[parents])
