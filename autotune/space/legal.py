"""The legal, distinct configs of a space, in factored form.

A config is a layout, one of that layout's pass options and one of its optimizer options. Listing the three
takes far fewer rows than listing their product. The knobs of the second round are listed only at their usual
values: `variants` gives the others, for the configs that are worth it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.arrays import Mask, Rows
from autotune.knobs.config import KNOBS, Config, knob_names, knobs_in
from autotune.knobs.knob import Knob, KnobGroup, Rule
from autotune.knobs.table import ConfigTable
from autotune.space.rules import ExtraRules, can_act, rules_of
from autotune.space.space import AUTO, DEFAULT, HELD, Space

MAX_ROWS = 30_000_000  # the limit on whole configs
MAX_OPTIONS = 4_000_000  # the limit on pass options, and on optimizer options
_ROWS_AT_ONCE = 2**20
_SAMPLE = 2000  # how many excluded rows are examined to find out what excludes them


class Side(NamedTuple):
    """The pass options or the optimizer options. Each row also has its kernels and its layout."""

    table: ConfigTable
    layout: Rows  # the number of each row's layout, in rising order


class Pairs(NamedTuple):
    """Whole configs, as a row of the pass options and a row of the optimizer options."""

    passes: Rows
    updates: Rows


@dataclass(frozen=True)
class LegalConfigs:
    layouts: int
    passes: Side
    updates: Side
    exclusions: list[str]  # the reason of every rule that left something out
    space: Space
    extra: ExtraRules | None

    def __len__(self) -> int:
        passes, updates = (
            np.bincount(side.layout, minlength=self.layouts) for side in (self.passes, self.updates)
        )
        return int(passes @ updates)

    def pairs(self, passes: Rows, updates: Rows) -> Pairs:
        """Joins each pass option to each optimizer option of its layout. `updates` is sorted."""
        layouts, wanted = self.updates.layout[updates], self.passes.layout[passes]
        start, end = (np.searchsorted(layouts, wanted, side) for side in ("left", "right"))
        counts = end - start
        _check_size(int(counts.sum()), MAX_ROWS, "configs to predict")
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        return Pairs(np.repeat(passes, counts), updates[np.repeat(start, counts) + within])

    def join(self, pairs: Pairs) -> ConfigTable:
        own = self.updates.table.only(knob_names("optimizer"))
        return self.passes.table.take(pairs.passes).beside(own.take(pairs.updates))

    @cached_property
    def table(self) -> ConfigTable:
        """Every config of the first round, as one table. This is only practical for a small space."""
        _check_size(len(self), MAX_ROWS, "configs")
        return self.join(self.pairs(np.arange(len(self.passes.table)), np.arange(len(self.updates.table))))


def legal_configs(
    job: Job,
    software: Software,
    space: Space,
    extra: ExtraRules | None = None,
    layouts: ConfigTable | None = None,
) -> LegalConfigs:
    """Lists the space's legal configs. If `layouts` is given, it replaces the space's own layouts."""
    while True:
        try:
            return _first_round(job, software, space, extra, layouts)
        except _NeededEarlyError as needed:
            space = replace(space, undeferred=(*space.undeferred, *needed.names))


class _NeededEarlyError(Exception):
    """These second-round knobs have to be searched in the first round."""

    def __init__(self, names: list[str]) -> None:
        self.names = names


def _first_round(
    job: Job, software: Software, space: Space, extra: ExtraRules | None, layouts: ConfigTable | None
) -> LegalConfigs:
    exclusions: dict[str, None] = {}

    def build(table: ConfigTable, *groups: KnobGroup) -> Side:
        origin = np.arange(len(table))
        for knob in knobs_in(*groups):
            before = table
            table, parents, reasons = _extend(table, knob, space, extra, usual_only=space.defers(knob.name))
            if reasons and (names := _in_the_way(before, table, parents, knob, space, extra)):
                raise _NeededEarlyError(names)
            if not len(table):
                raise InputError(
                    f"The search space '{space.name}' has no legal config for this job. {' '.join(reasons)}"
                )
            origin = origin[parents]
            exclusions.update(dict.fromkeys(reasons))
        return Side(table, origin)

    if layouts is None:
        layouts = build(ConfigTable(job, software, {}), "kernels", "layout").table
    passes = build(layouts, "passes")
    used, numbers = np.unique(passes.layout, return_inverse=True)
    updates = build(layouts.take(used), "optimizer")
    return LegalConfigs(len(used), Side(passes.table, numbers), updates, list(exclusions), space, extra)


def _in_the_way(
    table: ConfigTable,
    extended: ConfigTable,
    parents: Rows,
    knob: Knob,
    space: Space,
    extra: ExtraRules | None,
) -> list[str]:
    """Returns the second-round knobs whose usual values keep rows from a value that `knob` must have.

    For example, an fp8 job usually has fp8_param_gather, which a fixed optimizer_cpu_offload cannot run with.
    `extended` is `table` with the knob's column, and `parents` has the row that each came from.
    """
    is_listed = space.listing(knob.name) not in (AUTO, DEFAULT, HELD)
    if not (is_listed or space.must_enable(knob.name)):
        return []

    def as_asked(rows: ConfigTable) -> Mask:
        return is_listed | ~rows.equals(knob.name, knob.default)

    served = parents[as_asked(extended)]
    lost = np.flatnonzero(np.bincount(served, minlength=len(table)) == 0)
    if not len(lost):
        return []
    sample = table.take(lost[:: math.ceil(len(lost) / _SAMPLE)])

    def frees_a_row(earlier: str) -> bool:
        varied = sample
        # The earlier knob may be in the way of one that this knob needs.
        for name in (earlier, *knob.enabled_by):
            varied = _extend(varied, KNOBS[name], space, extra)[0] if len(varied) else varied
        return bool(len(varied) and as_asked(_extend(varied, knob, space, extra)[0]).any())

    # More layouts would multiply the whole space, so they are added only if no row is left.
    suspects = [name for name in table.columns if KNOBS[name].group == knob.group or not len(served)]
    return [name for name in suspects if space.defers(name) and frees_a_row(name)]


def contains(job: Job, software: Software, space: Space, extra: ExtraRules | None, config: Config) -> bool:
    """Returns whether either round of the search could reach this config."""
    return first_outside(job, software, space, extra, config) is None


def first_outside(
    job: Job, software: Software, space: Space, extra: ExtraRules | None, config: Config
) -> str | None:
    """Returns the first knob whose value in this config the space does not offer."""
    table = ConfigTable(job, software, {})
    for knob in knobs_in():
        table = _extend(table, knob, space, extra)[0]
        table = table.take(table.equals(knob.name, getattr(config, knob.name)))
        if not len(table):
            return knob.name
    return None


def offers_own_value(table: ConfigTable, knob: Knob, space: Space, extra: ExtraRules | None) -> Mask:
    """Returns the rows whose value of this knob the space offers, given the knobs before it."""
    listed, rules = space.values(knob.name, table.job), _rules(knob, table.job, space, extra)
    if listed == (knob.default,) and not knob.balanced:
        legal = table.equals(knob.name, knob.default)
    else:
        fixed = space.fixed.get(knob.name, knob.default) != knob.default
        values, offered = _offers(table, knob, space, rules, listed, fixed)
        place = table.map(knob.name, lambda value: values.index(value) if value in values else -1)
        legal = (place >= 0) & offered[np.arange(len(table)), place]
    for rule in rules:
        legal &= np.logical_not(rule.broken(table))
    return legal


def variants(
    table: ConfigTable, knob: Knob, space: Space, extra: ExtraRules | None
) -> tuple[ConfigTable, Rows]:
    """Returns the configs with each other value of a second-round knob, and the row that each came from.

    The knobs that it enables are varied along with it.
    """
    order = knobs_in()
    extended, parents, _ = _extend(table, knob, space, extra)
    own, before = (t.map(knob.name, str) for t in (extended, table))
    differs = own != before[parents]
    table, parents, changed = extended.take(differs), parents[differs], {knob.name}
    for later in order[order.index(knob) + 1 :]:
        if not len(table):
            break
        is_held = space.listing(later.name) == HELD and later.name in space.held
        if is_held or changed & set(later.enabled_by):
            table, rows, _ = _extend(table, later, space, extra, usual_only=space.defers(later.name))
            parents = parents[rows]
            changed.add(later.name)
        elif rules := _rules(later, table.job, space, extra):
            broken = np.any([np.broadcast_to(rule.broken(table), len(table)) for rule in rules], axis=0)
            if broken.any():
                table, parents = table.take(~broken), parents[~broken]
    return table, parents


def _rules(knob: Knob, job: Job, space: Space, extra: ExtraRules | None) -> list[Rule]:
    fixed = space.fixed.get(knob.name, knob.default) != knob.default
    # A user whose checkpoint holds the knob runs a release of Megatron that allows the value.
    rules = (r for r in rules_of(knob, job, extra) if not (r.ran_before and knob.name in space.fixed))
    return [r for r in rules if r.twin is None or (not fixed and _lists(space, job, r.twin))]


def _usual(table: ConfigTable, parents: Rows, legal: Mask, knob: Knob, space: Space) -> Mask:
    """Picks the first round's rows among each parent's legal ones. It keeps what a held value needs."""
    assert knob.first_round
    tests = [knob.first_round(table), table.equals(knob.name, knob.default)]
    if any(knob.name in KNOBS[name].enabled_by for name in space.held):
        tests.insert(0, table.equals(knob.name, getattr(space.baseline, knob.name)))
    usual = np.zeros(len(table), bool)
    served = np.zeros(parents.max(initial=0) + 1, bool)
    for test in (*tests, True):
        usual |= legal & test & ~served[parents]
        served[parents[usual]] = True
    return usual


def _extend(
    table: ConfigTable, knob: Knob, space: Space, extra: ExtraRules | None, usual_only: bool = False
) -> tuple[ConfigTable, Rows, list[str]]:
    """Adds a knob's column. Returns the legal rows, their rows in `table`, and why others were left out."""
    job, listed = table.job, space.values(knob.name, table.job)
    fixed = space.fixed.get(knob.name, knob.default) != knob.default
    rules = _rules(knob, job, space, extra)
    if listed == (knob.default,) and not knob.balanced:  # Most knobs take this shortcut.
        whole = table.with_column(knob.name, listed, np.zeros(len(table), np.uint8))
        if not any(np.any(rule.broken(whole)) for rule in rules):
            return whole, np.arange(len(table)), []
    size = max(1, _ROWS_AT_ONCE // max(len(listed), 1))
    pieces, parents, reasons = [], [], []
    for number, chunk in enumerate(table.chunks(size)):
        values, offered = _offers(chunk, knob, space, rules, listed, fixed)
        rows, codes = np.nonzero(offered)
        one_each = len(values) == 1 and len(rows) == len(chunk)
        piece = (chunk if one_each else chunk.take(rows)).with_column(knob.name, values, codes)
        keep = np.ones(len(piece), bool)
        for rule in rules:
            if (broken := keep & rule.broken(piece)).any():
                reasons.append(rule.reason.format(job=job))
                keep &= ~broken
        if usual_only and not one_each:
            keep = _usual(piece, rows, keep, knob, space)
        pieces.append(piece if keep.all() else piece.take(keep).without_unused(knob.name))
        parents.append(number * size + rows[keep])
        _check_size(sum(map(len, pieces)), MAX_OPTIONS, "pass or optimizer options")
    return (
        (pieces[0] if len(pieces) == 1 else ConfigTable.concatenate(pieces)),
        np.concatenate(parents),
        list(dict.fromkeys(reasons)),
    )


def _offers(
    table: ConfigTable, knob: Knob, space: Space, rules: list[Rule], listed: tuple[Any, ...], fixed: bool
) -> tuple[tuple[Any, ...], Mask]:
    """Returns the knob's values, and which of them each row tries: the listed ones, or else the default."""
    listing = space.listing(knob.name)
    takes_listed = np.ones(len(table), bool) if fixed else can_act(knob, table).copy()
    if listing == HELD and listed != (knob.default,):
        with_value = table.with_column(knob.name, listed, np.zeros(len(table), int))
        for rule in rules:
            takes_listed &= np.logical_not(rule.broken(with_value))
    offers = dict.fromkeys(listed, takes_listed)
    if listing == AUTO and knob.balanced:
        balanced = knob.balanced(table)
        for value in np.unique(balanced).tolist():
            own = value or knob.default
            offers[own] = offers.get(own, False) | (takes_listed & (balanced == value))
    offers[knob.default] = offers.get(knob.default, False) | ~takes_listed
    tried = {value: rows for value, rows in offers.items() if rows.any()}
    return tuple(tried), np.column_stack(list(tried.values()))


def _lists(space: Space, job: Job, values: Mapping[str, Any]) -> bool:
    return all(value in space.values(name, job) for name, value in values.items())


def _check_size(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(
            f"The search space has more than the limit of {limit:,} {what}. "
            "List fewer values, or hold some knobs with --fix."
        )
