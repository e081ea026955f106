"""Checks whether one config is legal, and says why it is not."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.arrays import Mask, Rows
from autotune.knobs.config import Config, knobs_in
from autotune.knobs.knob import Knob, Rule
from autotune.knobs.table import ConfigTable

# Further rules, such as what a target trainer cannot express, by the knob that they are checked with.
ExtraRules = Mapping[str, Sequence[Rule]]


def rules_of(knob: Knob, job: Job, extra: ExtraRules | None = None) -> Iterator[Rule]:
    if knob.needs:
        yield Rule(f"{knob.name} needs {knob.needs.what}.", lambda t: _lacks_need(knob, t))
    for block in job.model.blocks:
        yield from (Rule(reason, broken) for name, reason, broken in block.size_rules() if name == knob.name)
    yield from knob.rules
    yield from (extra or {}).get(knob.name, ())


def _lacks_need(knob: Knob, table: ConfigTable) -> Mask:
    is_set = ~table.equals(knob.name, knob.default)
    return is_set & ~can_act(knob, table) if is_set.any() else is_set


def can_act(knob: Knob, table: ConfigTable) -> Mask:
    return np.broadcast_to(knob.needs.met(table) if knob.needs else True, len(table))


def violations(
    job: Job, software: Software, config: Config, extra: ExtraRules | None = None, *, lenient: bool = False
) -> list[str]:
    """Returns the reasons why Megatron, or this software, cannot run `config`.

    With `lenient`, it leaves out those that `refused_now` only warns of.
    """
    table = ConfigTable.of(job, software, [config])
    # Later rules assume that the earlier ones hold.
    return next(filter(None, (_reasons(knob, table, extra, lenient) for knob in knobs_in())), [])


def legal_rows(table: ConfigTable) -> Rows:
    """Returns the rows that break no rule for which a user's own config would be refused."""
    rows = np.arange(len(table))
    for knob in knobs_in():
        for rule in rules_of(knob, table.job):
            binds = rule.twin is None and not rule.ran_before and rule.own_config == "refused"
            if binds and len(rows) and np.any(broken := rule.broken(table)):
                kept = np.flatnonzero(~np.broadcast_to(broken, len(rows)))
                rows, table = rows[kept], table.take(kept)
    return rows


def check_config(job: Job, software: Software, config: Config) -> None:
    if reasons := violations(job, software, config, lenient=True):
        raise InputError(f"The config `{config}` is not legal for this job. {' '.join(reasons)}")


def refused_now(job: Job, software: Software, config: Config) -> list[str]:
    """Returns a warning for each rule that a user's own config, or a stored one, may break and does."""
    table, lead = ConfigTable.of(job, software, [config]), "This config may not run as it is written."
    return [
        f"{'Only earlier releases of Megatron run this.' if rule.ran_before else lead} "
        + rule.reason.format(job=job)
        for knob in knobs_in()
        for rule in knob.rules
        if (rule.ran_before or rule.own_config != "refused") and np.any(rule.broken(table))
    ]


def release_held(
    job: Job,
    software: Software,
    config: Config,
    fixed: Collection[str] = (),
    resettable: Literal["held", "second round", "all"] = "held",
) -> tuple[Config, dict[str, str]]:
    """Resets each knob whose value is illegal here to its default. Also returns the reason for each reset.

    Held knobs can always be reset, and `resettable` says which others can. The `fixed` ones never are.
    """
    released = {}
    for knob in knobs_in():
        is_optional = knob.held or resettable == "all" or (resettable == "second round" and knob.second_round)
        resetting = [rule for rule in knob.rules if rule.own_config == "reset"]
        if not (is_optional or resetting) or knob.name not in config.changes() or knob.name in fixed:
            continue
        table = ConfigTable.of(job, software, [config])
        reasons = [rule.reason.format(job=job) for rule in resetting if np.any(rule.broken(table))]
        if is_optional:
            reasons += _reasons(knob, table, lenient=True)
        if reasons:
            config, released[knob.name] = config.but(**{knob.name: knob.default}), reasons[0]
    return config, released


def _reasons(
    knob: Knob, table: ConfigTable, extra: ExtraRules | None = None, lenient: bool = False
) -> list[str]:
    binding = (rule for rule in rules_of(knob, table.job, extra) if rule.twin is None and not rule.ran_before)
    binding = (rule for rule in binding if rule.own_config == "refused" or not lenient)
    reasons = [rule.reason.format(job=table.job) for rule in binding if np.any(rule.broken(table))]
    return list(dict.fromkeys(reasons))  # Similar blocks have the same rules.
