"""Finds what each knob is worth, by changing it alone in the winner or in the most similar config."""

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from autotune.errors import InputError
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob, spell_value
from autotune.knobs.table import ConfigTable
from autotune.predictor.predict import predict_configs, predict_table
from autotune.records.result import Point, Result
from autotune.records.study import Study
from autotune.report.why import largest_change
from autotune.space.legal import legal_configs
from autotune.space.precision import ACCUMULATION, lowered, safe_depth
from autotune.space.rules import can_act
from autotune.space.space import AUTO, Space
from autotune.trainers.registry import TARGETS
from autotune.units import format_seconds

# The predictor cannot tell smaller changes from none, and allocators move memory by as much.
SMALLEST_CHANGE = 0.003
MOST_PAIRS_TRIED = 20


class Effect(NamedTuple):
    knob: str
    value: str  # the winner's
    change: str  # with whatever has to change along with it
    evidence: str = ""
    speed: float | None = None  # the change in tokens/s/GPU; None where there is none to measure
    speed_share: float = 0.0
    memory_gib: float | None = None
    note: str = ""
    least: float = 0.0  # the smallest change in speed that would show
    base: str = ""  # the config that it is changed in, where the winner rules the knob out
    cause: str = ""  # the part of the step whose predicted time changes most
    missing_in: str = ""  # the study's trainer, if that has no setting for the knob


def knob_effects(study: Study, winner: Point, only: Collection[str] = KNOBS) -> list[Effect]:
    """Returns the effect of each change. The knobs that affect speed most come first."""
    measured = {p.config: p.result for p in study.points if p.result.evidence != "predicted"}
    neighbours = cache(lambda: _neighbours(study, winner.config))
    table = ConfigTable.of(study.setup.job, study.setup.software, [winner.config])
    varied = {name for point in study.points for name in point.config.changes(winner.config)}
    names = [
        n
        for n, knob in KNOBS.items()
        if n in only and (n in varied or n in winner.config.changes() or not (knob.held or knob.balanced))
    ]
    effects, pairs = [], []
    for name in names:
        knob, value = KNOBS[name], spell_value(getattr(winner.config, name))
        others: list[Config] = []
        why_not = f"It needs {knob.needs.what}." if knob.needs else ""
        if can_act(knob, table).all():
            others, why_not = _alternatives(study, winner.config, name, set(measured))
        for config in others:
            changes = config.changes(winner.config)
            along = [
                f"{other}={spell_value(v)}"
                for other, v in changes.items()
                if other != name and not KNOBS[other].summary
            ]
            change = spell_value(changes[name]) + (f" (with {', '.join(along)})" if along else "")
            pairs.append((Effect(name, value, change), winner.config, config))
        if others:
            continue
        if pair := _nearest_pair(study, neighbours(), name):
            off, on = (spell_value(getattr(config, name)) for config in pair)
            pairs.append((Effect(name, off, on, base=str(pair[0])), *pair))
        else:
            effects.append(Effect(name, value, "", note=why_not))
    configs = list(dict.fromkeys([winner.config, *(config for _, *pair in pairs for config in pair)]))
    predictions = predict_configs(study.setup.job, configs, study.setup.software)
    scale = winner.result.speed / predictions[0].tokens_per_s_per_gpu  # All rows are scaled to the winner.
    predicted = {
        config: one.result().but(tokens_per_s_per_gpu=scale * one.tokens_per_s_per_gpu)
        for config, one in zip(configs, predictions, strict=True)
    }
    effects += [_compare(effect, study, base, config, measured, predicted) for effect, base, config in pairs]
    if study.setup.cannot_predict:
        effects = [e._replace(cause="") for e in effects if e.evidence not in ("", "predicted")]
    if target := study.setup.target and TARGETS[study.setup.target]:
        effects = [
            e if target.supports(KNOBS[e.knob]) else e._replace(missing_in=target.title) for e in effects
        ]
    weight = {
        name: max((bool(e.change), abs(e.speed_share)) for e in effects if e.knob == name)
        for name in {effect.knob for effect in effects}
    }
    return sorted(effects, key=lambda effect: weight[effect.knob], reverse=True)


def _alternatives(study: Study, winner: Config, name: str, tried: set[Config]) -> tuple[list[Config], str]:
    """Returns the winner with the knob's nearest legal values and those that ran, or why there are none."""
    job, knob, own = study.setup.job, KNOBS[name], getattr(winner, name)
    knobs: dict[str, Any] = {other.name: _following(other, winner) for other in KNOBS.values()}
    if name == "recompute_method":  # `recompute_num_layers` means something else under each method.
        knobs["recompute_num_layers"] = (winner.recompute_num_layers if own == "uniform" else 1,)
    try:
        legal = legal_configs(job, study.setup.software, Space(name, knobs | {name: AUTO}))
    except InputError:
        return [], "No other value is legal here."
    table, reasons = legal.table, legal.exclusions
    others = [config for config in map(table.config, range(len(table))) if getattr(config, name) != own]
    others = _with_own_split(others, winner)
    if knob.kind == "count":
        others.sort(key=lambda config: getattr(config, name) or 0)
        below = [config for config in others if (getattr(config, name) or 0) < (own or 0)]
        nearest = below[-1:] + others[len(below) :][:1]
        others = [config for config in others if config in nearest or config in tried]
    needs = f"It needs {knob.needs.what}." if knob.needs else "No other value is legal here."
    return others, reasons[0] if reasons else needs


def _with_own_split(configs: list[Config], winner: Config) -> list[Config]:
    """Of configs that differ only in how layers are split over stages, keeps the nearest to the winner."""
    splits = {name: knob.default for name, knob in KNOBS.items() if knob.balanced}
    nearest: dict[Config, Config] = {}
    for config in sorted(configs, key=lambda config: len(config.changes(winner))):
        nearest.setdefault(config.but(**splits), config)
    return [config for config in configs if config in nearest.values()]


def _neighbours(study: Study, winner: Config) -> ConfigTable:
    """Lists configs of every layout in which each other knob is the winner's, its default or turned on."""
    job = study.setup.job

    def values(knob: Knob) -> tuple[Any, ...] | str:
        own = getattr(winner, knob.name)
        if knob.held or knob.name == "micro_batch_size":
            return (own,)
        if knob.second_round:
            return (knob.default,)
        if knob.kind == "flag" or (knob.group == "layout" and not knob.needs):
            return AUTO
        usual = list(knob.values(job))
        return (own, knob.default, usual[len(usual) // 2])

    space = Space("neighbours", {name: values(knob) for name, knob in KNOBS.items()})
    try:
        return legal_configs(job, study.setup.software, space).table
    except InputError:
        return ConfigTable.of(job, study.setup.software, [winner])


def _nearest_pair(study: Study, table: ConfigTable, name: str) -> tuple[Config, Config] | None:
    """Returns a config with the knob off and with it on, which otherwise differs least from the winner."""
    winner, default = study.recommendation.winner, KNOBS[name].default
    rows = np.flatnonzero(~table.equals(name, default))
    if winner is None or not len(rows):
        return None
    on = table.take(rows)
    distance = np.sum([~on.equals(other, getattr(winner.config, other)) for other in KNOBS], axis=0)
    predicted = predict_table(on)
    too_large = predicted.peak_memory_gib > study.setup.budget.memory_gib
    for row in np.lexsort((predicted.step_time_s, distance, too_large))[:MOST_PAIRS_TRIED]:
        after = on.config(row)
        before = after.but(**{name: default})  # This equals `after` if null stands for that value.
        if before != after and table.find(before) is not None:
            return before, after
    return None


def _compare(
    effect: Effect,
    study: Study,
    base: Config,
    config: Config,
    measured: dict[Config, Result],
    predicted: dict[Config, Result],
) -> Effect:
    after = measured.get(config)
    if after and after.failure:
        return effect._replace(
            evidence=after.evidence, note=f"Failed: {after.failure.cause.replace('_', ' ')}."
        )
    known = measured[base] if base in measured and measured[base].ok else None
    if known and after:
        before, least = known, study.recommendation.noise
    else:  # Two predictions are compared, so that the predictor's bias cancels.
        before, after, least = predicted[base], predicted[config], SMALLEST_CHANGE
    share, gib = after.speed / before.speed - 1, after.memory - before.memory
    return effect._replace(
        evidence=after.evidence,
        least=least,
        speed=share * (known or before).speed if abs(share) > least else None,
        speed_share=share,
        cause=_main_cause(predicted[base], predicted[config]) if abs(share) > least else "",
        memory_gib=gib if abs(gib) > SMALLEST_CHANGE * before.memory else None,
        note=_why_not_chosen(study, base, config, (known or before).memory + gib),
    )


def _why_not_chosen(study: Study, base: Config, config: Config, memory_gib: float) -> str:
    job = study.setup.job
    depth = config.micro_batches(job)
    if ACCUMULATION in set(lowered(config)) - set(lowered(base)) and depth > safe_depth(job):
        return (
            f", ruled out: a step adds up {depth} micro batches, and 16 bits are safe for {safe_depth(job)}"
        )
    return ", over budget" if memory_gib > study.setup.budget.memory_gib else ""


def _main_cause(before: Result, after: Result) -> str:
    """Names the part of the step that does most to make it longer, or shorter."""
    part, seconds = largest_change(before.time_s, after.time_s)
    return f"{format_seconds(abs(seconds))} {'more' if seconds > 0 else 'less'} per step in “{part}”"


def _following(knob: Knob, winner: Config) -> tuple[Any, ...] | str:
    """Returns a knob's values while another knob changes. It keeps the winner's value if it can."""
    own = getattr(winner, knob.name)
    if knob.balanced and own == knob.default:
        return AUTO
    if own is None and knob.needs and (knob.lean or knob.null_means):
        return knob.lean or AUTO
    return (own,)
