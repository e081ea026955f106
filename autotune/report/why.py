"""Explains a winner: what each change from the baseline is worth, and what would make it faster still."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, compress, pairwise
from typing import NamedTuple

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import spell_value
from autotune.knobs.table import ConfigTable
from autotune.models.costs import ATTENTION, MATMUL
from autotune.predictor.predict import predict_config, predict_configs
from autotune.predictor.prediction import Prediction
from autotune.records.study import Setup, Study
from autotune.report.padding import packing_gain
from autotune.space.rules import legal_rows, violations
from autotune.units import format_gib, format_seconds

# A step's effect on speed or memory is named in its reason if it is at least this share.
NOTICEABLE = 0.002
# Something outside the search is suggested if it is predicted to gain this much.
WORTH_SUGGESTING = 0.02
NO_EFFECT = "It makes no predicted difference once the changes above are made."


class Step(NamedTuple):
    changes: list[str]  # Each gives a knob's name, its old value and its new one.
    gain: float  # a share of the baseline's speed, so that the steps add up to the whole gain
    memory_gib: float
    reason: str


def steps_to_winner(study: Study) -> list[Step]:
    """Changes the baseline into the winner, one legal step at a time, and predicts each step's effect.

    If trials measured another gain than the steps predict, a last step holds the difference.
    """
    setup, winner, baseline = study.setup, study.recommendation.winner, study.recommendation.baseline
    if setup.cannot_predict or not (winner and baseline) or winner.config == baseline.config:
        return []
    path = _path(setup, baseline.config, winner.config)
    predictions = predict_configs(setup.job, path, setup.software)
    # Neighbouring steps that change nothing noticeable are shown as one.
    idle = [False, *(_reason(*pair) == NO_EFFECT for pair in pairwise(predictions)), False]
    kept = [not (before and after) for before, after in pairwise(idle)]
    path, predictions = list(compress(path, kept)), list(compress(predictions, kept))
    # The running totals are rounded as they are printed, so that the printed steps add up too.
    totals = [
        round(one.tokens_per_s_per_gpu / predictions[0].tokens_per_s_per_gpu - 1, 3) for one in predictions
    ]
    steps = [
        Step(
            _spelled(*configs),
            to - since,
            new.peak_memory_gib - old.peak_memory_gib,
            _reason(old, new),
        )
        for configs, (since, to), (old, new) in zip(
            pairwise(path), pairwise(totals), pairwise(predictions), strict=True
        )
    ]
    if setup.runs_trials and (gain := study.recommendation.gain) is not None:
        gib = winner.result.memory - baseline.result.memory - sum(step.memory_gib for step in steps)
        steps.append(
            Step(
                [],
                round(gain, 3) - totals[-1],
                gib,
                f"This is how far the {setup.evidence} figures differ from the predicted ones above.",
            )
        )
    return steps


def _path(setup: Setup, start: Config, goal: Config) -> list[Config]:
    path = [start]
    while left := goal.changes(path[-1]):
        first, *others = left
        own = {first, *(name for name in others if first in KNOBS[name].leaders)}
        # A knob moves with those that refine it, and with as few more as make the config legal.
        moves = [own | set(more) for count in range(3) for more in combinations(others, count)]
        moves += [
            own | {name for name in others if KNOBS[name].group in groups}
            for groups in (("layout",), ("layout", "passes"))
        ]
        configs = [path[-1].but(**{name: left[name] for name in move}) for move in moves]
        legal = legal_rows(ConfigTable.of(setup.job, setup.software, configs))
        nearer = (configs[row] for row in legal if len(goal.changes(configs[row])) < len(left))
        path.append(next(nearer, goal))
    return path


def _spelled(before: Config, after: Config) -> list[str]:
    def spell(config: Config, name: str) -> str:
        value, summary = getattr(config, name), KNOBS[name].summary
        return f"{summary(value)} layers a chunk" if summary and value else spell_value(value)

    return [f"{name}: {spell(before, name)} -> {spell(after, name)}" for name in after.changes(before)]


def _reason(old: Prediction, new: Prediction) -> str:
    effects = []
    if abs(new.step_time_s / old.step_time_s - 1) >= NOTICEABLE:
        part, seconds = largest_change(old.time_s, new.time_s)
        effects.append(
            f"{'adds' if seconds > 0 else 'saves'} {format_seconds(abs(seconds))} of {part} per step"
        )
    if abs(new.peak_memory_gib / old.peak_memory_gib - 1) >= 5 * NOTICEABLE:
        part, gib = largest_change(old.memory_gib, new.memory_gib)
        effects.append(
            f"{'holds' if gib > 0 else 'frees'} {format_gib(abs(gib))} {'more ' * (gib > 0)}of {part}"
        )
    return f"It {', and '.join(effects)}." if effects else NO_EFFECT


def largest_change(before: dict[str, float], after: dict[str, float]) -> tuple[str, float]:
    """Returns the part that does most to move the total in the direction that it moves."""
    added = {part: after.get(part, 0) - before.get(part, 0) for part in before | after}
    part = (max if sum(added.values()) > 0 else min)(added, key=added.__getitem__)
    return part, added[part]


def limits(study: Study) -> list[str]:
    """Says what holds the winner back now, and what outside the search would help most."""
    setup, winner = study.setup, study.recommendation.winner
    if winner is None or setup.cannot_predict or setup.job.gpu_type == "cpu":
        return []
    predicted = predict_config(setup.job, winner.config, setup.software)
    shares = {part: seconds / predicted.step_time_s for part, seconds in predicted.time_s.items()}
    useful = shares.pop(MATMUL, 0) + shares.pop(ATTENTION, 0)
    largest = sorted(shares, key=shares.__getitem__)[:-3:-1]  # the two largest of the other parts
    rest = " and ".join(f"{part} ({shares[part]:.0%})" for part in largest)
    lines = [f"Matrix products and attention take {useful:.0%} of its step. Most of the rest is {rest}."]
    roomier = [c for c in study.by_budget if c.least_budget_gib > setup.budget.memory_gib]
    if roomier and (gain := roomier[-1].result.speed / winner.result.speed - 1) >= WORTH_SUGGESTING:
        budget = format_gib(roomier[-1].least_budget_gib)
        lines.append(f"Memory limits it too: under a budget of {budget}, a config is {gain:.1%} faster.")
    helps = sorted(
        (each for each in _outside_the_search(setup, winner.config) if each[0] >= WORTH_SUGGESTING),
        reverse=True,
    )
    if helps:
        listed = ", ".join(f"{what} {gain:+.0%}" for gain, what in helps)
        lines.append(f"Outside the search, these are predicted to help most: {listed}.")
    return lines


def _outside_the_search(setup: Setup, config: Config) -> Iterator[tuple[float, str]]:
    """Yields each change to the job with its gain under the same config. A new study may find more."""
    job, software = setup.job, setup.software
    yield packing_gain(job, config, software) - 1, "packing the rows (--packed)"
    changes: dict[str, dict[str, object]] = {}
    if not (job.correction and job.correction.extra_step_s):  # A larger batch may only stretch that time too.
        changes["twice the global batch"] = {"global_batch_size": 2 * job.global_batch_size}
    if job.precision == "bf16" and software.transformer_engine:
        changes["fp8 (--precision fp8)"] = {"precision": "fp8"}
    if job.nodes > 1:
        faster = job.gpu.but(inter_node_bandwidth=2 * job.gpu.inter_node_bandwidth)
        changes["a network twice as fast"] = {"gpu": faster}
    speed = predict_config(job, config, software).tokens_per_s_per_gpu
    for what, change in changes.items():
        with suppress(InputError):  # The GPU may have no fp8.
            other = Job.parse(dict(job) | change)
            if not violations(other, software, config):
                yield predict_config(other, config, software).tokens_per_s_per_gpu / speed - 1, what
