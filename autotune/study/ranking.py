"""Ranks the configs from the trials so far. It keeps no state, so a resumed study finds the same order."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median, variance
from typing import Any

import scipy

from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.records.result import Failure, Point, Result
from autotune.records.study import Check, Finalist, Trial
from autotune.search.problem import SearchProblem
from autotune.space.precision import LEAST_GAIN, lowered
from autotune.space.preferences import risky_features
from autotune.space.simplifying import MOST_CONCEDED
from autotune.study.checks import check_results

MAX_FINALISTS = 3  # including the baseline. One more runs if the leader has two rivals that it must face.
# After this many finalists fail, the set-up is probably at fault, and more runs would be wasted.
MAX_DISQUALIFIED = 4
# A config that looked this much slower than the leader, beyond noise, is no finalist.
FINALIST_MARGIN = 0.10
# Runs on one machine drift by about this much, however well their repeats agree.
LEAST_TIE = 0.01
# One run of each shows a gap this large to be real, on a machine whose steps are steady.
CLEAR_GAP = 0.03
# A config that needs this much less memory than the winner is a real alternative to it.
LEANER = 0.05


class Ranking:
    def __init__(self, problem: SearchProblem, trials: Sequence[Trial]) -> None:
        self.setup, self.trials = problem.setup, trials
        baseline = problem.baseline([trial for trial in trials if trial.searched])
        self._searched = {trial.config: trial for trial in trials if trial.searched}
        self.repeats: dict[Config, list[Trial]] = defaultdict(list)
        for trial in trials:  # repeats from every search in the folder count, since the job is the same
            if trial.role == "repeat" and trial.conclusive:
                self.repeats[trial.config].append(trial)
        self._eligible, self._fits, self._baseline_config = problem.eligible, problem.fits, baseline
        # If the baseline runs and can save and load a checkpoint, a finalist must be able to as well.
        ran = baseline in self._searched and self._searched[baseline].result.ok
        self.working_baseline = baseline if ran else None
        self._rank({config: self._with_later_trials(trial) for config, trial in self._searched.items()})
        # A repeated speed is compared only with other repeated ones.
        if self.finalists and all(self.repeats[point.config] for point in self.finalists):
            speeds = {point.config: self._repeat_speeds(point.config) for point in self.finalists}
            bias = fmean(fmean(speeds[point.config]) / point.result.speed for point in self.finalists)
            self._rank({config: self._pooled(point, bias) for config, point in self.by_config.items()})
        else:
            speeds = {}
        self._repeated = speeds
        self.noise = self._tie_margin()
        self.contenders = [point for point in self.finalists if self._pays(point)]
        winner = self._winner() if self.setup.runs_trials else problem.predicted_winner
        if winner and self.fresh_speeds(winner):
            # The stated gain is the ratio of these two figures, so both count every repeat.
            stated = {
                c: self._pooled(self.by_config[c], 1.0) for c in (winner, baseline) if c in self.by_config
            }
            stated[winner] = stated[winner].but(result=stated[winner].result.but(reused_processes=False))
            self._rank(self.by_config | stated)
        self.winner = self.by_config.get(winner) if winner else None

    def _rank(self, by_config: dict[Config, Point]) -> None:
        self.by_config = by_config
        self.points = [point for point in by_config.values() if self._eligible(point.config)]
        self.fitting = [point for point in self.points if self._fits(point)]
        self.fitting = self.fitting or [
            point for point in self.points if self.setup.budget.admits(point.result)
        ]
        self.baseline = by_config.get(self._baseline_config) if self._baseline_config else None
        self.finalists = self._finalists()

    def tied_or_better(self, point: Point, other: Point) -> bool:
        return point.result.speed >= other.result.speed * (1 - self.noise)

    @property
    def leader(self) -> Point:
        return max(self.contenders, key=lambda point: point.result.speed)

    @property
    def passed_over(self) -> list[Point]:
        """The configs that are at least as fast as the winner on the same evidence, but gain too little."""
        if (winner := self.winner) is None:
            return []
        rivals = self.finalists if self.setup.runs_trials else self.fitting
        alike = (p for p in rivals if bool(self.repeats[p.config]) == bool(self.repeats[winner.config]))
        return [point for point in alike if point is not winner and point.result.speed >= winner.result.speed]

    @property
    def leaner_ties(self) -> list[Point]:
        """The passed-over points that stay on the front, since they also need clearly less memory."""
        limit = (1 - LEANER) * self.winner.result.memory if self.winner else 0
        return [point for point in self.passed_over if point.result.memory <= limit]

    def first_trial(self, config: Config) -> Trial:
        return self._searched[config]

    def must_pay(self, config: Config) -> bool:
        """Says whether the config lowers precision unasked, and so must be clearly faster."""
        return not set(lowered(config)) <= set(self.setup.lowered_by_user)

    def _pays(self, point: Point) -> bool:
        exact = [other.result.speed for other in self.finalists if not self.must_pay(other.config)]
        least_gain = max(LEAST_GAIN, min(self.noise, MOST_CONCEDED))
        return not self.must_pay(point.config) or point.result.speed >= (1 + least_gain) * max(
            exact, default=0
        )

    @property
    def disqualified(self) -> list[Point]:
        """The points that passed their short trial but failed a repeat or a check."""
        return [p for p in self.points if not p.result.ok and self._searched[p.config].result.ok]

    @property
    def falls_back(self) -> bool:
        """Says whether the baseline wins because too many others failed, at least one over a checkpoint."""
        causes = [point.result.failure.cause for point in self.disqualified if point.result.failure]
        return len(causes) >= MAX_DISQUALIFIED and "cannot_resume" in causes and self.baseline in self.fitting

    @property
    def gave_up(self) -> bool:
        return len(self.disqualified) >= MAX_DISQUALIFIED and not self.falls_back

    def in_doubt(self) -> list[Config]:
        """Returns the finalists that need a second repeat, once each has had one.

        A finalist needs none if its short trial and its repeat agree that it is clearly slower than the
        leader, or that the two are tied.
        """
        first = {point.config: self.repeats[point.config][0].result for point in self.finalists}
        if len(first) < 2:
            return []
        leader = max(first, key=lambda config: first[config].speed)

        def is_clear(config: Config) -> bool:
            gap = 1 - first[config].speed / first[leader].speed
            short_gap = 1 - self._searched[config].result.speed / self._searched[leader].result.speed
            noise = math.hypot(first[config].noise or 0, first[leader].noise or 0)
            if gap > max(CLEAR_GAP, 3 * noise):
                return short_gap > LEAST_TIE
            return max(gap, abs(short_gap), 3 * noise) <= LEAST_TIE

        rivals = [config for config in first if config != leader and not is_clear(config)]
        return [config for config in first if rivals and config in (leader, *rivals)]

    def finalist_records(self) -> list[Finalist]:
        return [
            Finalist(config=point.config, speeds=speeds, tied=self.tied_or_better(point, self.leader))
            for point in self.finalists
            if (speeds := self._repeated.get(point.config))
        ]

    def checks(self) -> list[Check]:
        """Returns the winner's checks, and then those of every config that a check disqualified."""
        subjects = [self.winner.config] if self.winner else []
        checked = dict.fromkeys(trial.subject for trial in self.trials if trial.subject)
        subjects += [
            config for config in checked if config in self.by_config and not self.by_config[config].result.ok
        ]
        return [check for config in subjects for check in self._check_results(config)[0]]

    def _check_results(self, config: Config) -> tuple[list[Check], Failure | None]:
        return check_results(self.setup, self.trials, config, self.working_baseline)

    def fresh_speeds(self, config: Config) -> list[float]:
        """Returns the speeds of the config's repeats in new processes, which is how production runs."""
        results = (trial.result for trial in self.repeats[config])
        return [result.speed for result in results if result.ok and not result.reused_processes]

    def _repeat_speeds(self, config: Config) -> tuple[float, ...]:
        return tuple(trial.result.speed for trial in self.repeats[config] if trial.result.ok)

    def _with_later_trials(self, searched: Trial) -> Point:
        """Returns the short trial's figures, with any failure or higher peak from later trials."""
        config = searched.config
        runs = [searched.result, *(trial.result for trial in self.repeats[config])]
        failure = next((run.failure for run in runs if run.failure), None)
        result = searched.result.but(
            failure=failure or self._check_results(config)[1],
            peak_memory_gib=max(run.peak_memory_gib or 0 for run in runs) or None,
            memory_budget_gib=self.setup.budget.memory_gib,
        )
        return Point(config=config, result=result)

    def _pooled(self, point: Point, bias: float) -> Point:
        """Replaces the short trial's speed by the repeats' mean, or corrects it by the finalists' `bias`."""
        result = point.result
        if speeds := self._repeat_speeds(point.config):
            speed = fmean(speeds)
            noise = math.sqrt(variance(speeds) / len(speeds)) / speed if len(speeds) > 1 else result.noise
            return self._at_speed(point, speed, noise=noise, extrapolated=False, ended_early=False)
        return self._at_speed(point, result.speed * min(bias, 1.0)) if result.extrapolated else point

    def _at_speed(self, point: Point, speed: float, **more: Any) -> Point:
        step_s = self.setup.job.step_time_s(speed)
        figures = {
            "tokens_per_s_per_gpu": speed,
            "step_time_s": step_s,
            "time_s": _scaled(point.result, step_s),
        }
        return point.but(result=point.result.but(**figures, **more))

    def _tie_margin(self) -> float:
        """Returns the gap between two mean speeds that noise alone exceeds one time in twenty."""
        if not self.setup.runs_trials:
            return 0.0
        within = [t.result.noise for t in self.trials if t.result.noise is not None and t.role != "check"]
        groups = [speeds for speeds in self._repeated.values() if len(speeds) > 1]
        if not groups:
            return max(LEAST_TIE, tie_of_single_runs(median(within or [0.0])))
        spread = math.sqrt(fmean(variance(speeds) / fmean(speeds) ** 2 for speeds in groups))
        freedom = sum(len(speeds) - 1 for speeds in groups)
        error = spread * math.sqrt(2 / fmean(map(len, groups)))
        return min(0.5, max(LEAST_TIE, scipy.special.stdtrit(freedom, 0.95) * error))

    def _finalists(self) -> list[Point]:
        """Picks the finalists by their short trials alone, so the list is stable while they are repeated."""

        def short(point: Point) -> float:
            return self._searched[point.config].result.speed

        ranked = sorted(self.fitting, key=short, reverse=True)
        if not ranked:
            return []
        if self.falls_back:
            return [point for point in ranked if point is self.baseline]
        noise = self._searched[ranked[0].config].result.noise or 0
        margin = FINALIST_MARGIN + 2 * noise
        near = [p for p in ranked if p is not self.baseline and short(p) >= short(ranked[0]) * (1 - margin)]
        baseline = [point for point in ranked if point is self.baseline]
        # The leader is compared with the best full-precision config, and with the simplest that may tie.
        exact = next((point for point in ranked if not self.must_pay(point.config)), None)
        close = [p for p in near if short(p) >= short(ranked[0]) * (1 - CLEAR_GAP - 2 * noise)]
        if self.setup.ran_out_of_memory:  # The smallest change wins, however slow it is.
            close = [min(ranked, key=self._complexity)]
            near += [point for point in close if point not in near]
        needed = [*near[:1], exact, min(close, key=self._complexity, default=None)]
        chosen = [point for point in near if any(point is other for other in needed)]
        chosen += [point for point in near if point not in chosen][
            : max(MAX_FINALISTS - len(baseline + chosen), 0)
        ]
        return sorted(chosen + baseline, key=short, reverse=True)

    def _complexity(self, point: Point) -> tuple[int, int]:
        """Counts the risky features that the config adds to the baseline, and then all its differences."""
        baseline = self._baseline_config or Config()
        own, usual = risky_features(
            ConfigTable.of(self.setup.job, self.setup.software, [point.config, baseline])
        ).T
        return int((own & ~usual).sum()), len(point.config.changes(baseline))

    def _winner(self) -> Config | None:
        """Among the configs tied with the fastest, returns the one that is nearest to the baseline."""
        if not self.finalists or self.gave_up:
            return None
        floor = self.leader.result.speed * (1 - min(self.noise, MOST_CONCEDED))
        tied = [p for p in self.contenders if p.result.speed >= floor or self.setup.ran_out_of_memory]
        return min(tied, key=lambda point: (self._complexity(point), point.result.memory)).config


def tie_of_single_runs(noise: float) -> float:
    """Returns two standard errors of the gap between two runs that each have this much noise."""
    return 2 * math.sqrt(2) * noise


def _scaled(result: Result, step_s: float) -> dict[str, float]:
    """Returns the parts of the result's step, scaled to add up to `step_s`."""
    return {part: seconds * step_s / sum(result.time_s.values()) for part, seconds in result.time_s.items()}
