"""Checks whether one config is legal, and says why it is not."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.arrays import Mask
from autotune.knobs.config import Config, knobs_in
from autotune.knobs.knob import Knob, Rule
from autotune.knobs.table import ConfigTable
from autotune.models.model import Model

# Further rules, such as what a target trainer cannot express, by the knob that they are checked with.
ExtraRules = Mapping[str, Sequence[Rule]]


def rules_of(knob: Knob, job: Job, extra: ExtraRules | None = None) -> Iterator[Rule]:
    if knob.needs:
        yield Rule(f"{knob.name} needs {knob.needs.what}.", lambda t: _lacks_need(knob, t))
    yield from _block_rules(job.model).get(knob.name, {}).values()
    yield from knob.rules
    yield from (extra or {}).get(knob.name, ())


@lru_cache(maxsize=64)
def _block_rules(model: Model) -> dict[str, dict[str, Rule]]:
    """Returns the rules that the model's blocks declare, by knob and then by reason."""
    rules: dict[str, dict[str, Rule]] = {}
    for block in model.blocks:
        for knob, reason, broken in block.size_rules():
            rules.setdefault(knob, {})[reason] = Rule(reason, broken)
    return rules


def _lacks_need(knob: Knob, table: ConfigTable) -> Mask:
    is_set = ~table.equals(knob.name, knob.default)
    return is_set & ~can_act(knob, table) if is_set.any() else is_set


def can_act(knob: Knob, table: ConfigTable) -> Mask:
    return np.broadcast_to(knob.needs.met(table) if knob.needs else True, len(table))


def violations(job: Job, software: Software, config: Config, extra: ExtraRules | None = None) -> list[str]:
    """Returns the reasons why Megatron, or this software, cannot run `config`. It is empty for a legal one."""
    table = ConfigTable.of(job, software, [config])
    # Later rules assume that the earlier ones hold.
    return next(filter(None, (_reasons(knob, table, extra) for knob in knobs_in())), [])


def check_config(job: Job, software: Software, config: Config) -> None:
    if reasons := violations(job, software, config):
        raise InputError(f"The config `{config}` is not legal for this job. {' '.join(reasons)}")


def refused_now(job: Job, software: Software, config: Config) -> list[str]:
    """Returns a sentence for each reason why the newest Megatron refuses a config that older ones ran."""
    table = ConfigTable.of(job, software, [config])
    broken = (
        rule for knob in knobs_in() for rule in knob.rules if rule.ran_before and np.any(rule.broken(table))
    )
    return [f"Only earlier releases of Megatron run this. {rule.reason.format(job=job)}" for rule in broken]


def release_held(
    job: Job,
    software: Software,
    config: Config,
    fixed: Collection[str] = (),
    second_round: bool = False,
    every: bool = False,
    resettable: Literal["held", "second round", "all"] = "held",
) -> tuple[Config, dict[str, str]]:
    """Resets each knob whose value is illegal here to its default. Also returns the reason for each reset.

    Held knobs can always be reset, and `resettable` says which others can. The `fixed` ones never are.
    """
    resettable = "all" if every else "second round" if second_round else resettable
    released = {}
    for knob in knobs_in():
        is_optional = knob.held or resettable == "all" or (resettable == "second round" and knob.second_round)
        may_yield = is_optional and knob.name in config.changes() and knob.name not in fixed
        if may_yield and (reasons := _reasons(knob, ConfigTable.of(job, software, [config]))):
            config, released[knob.name] = config.but(**{knob.name: knob.default}), reasons[0]
    return config, released


def _reasons(knob: Knob, table: ConfigTable, extra: ExtraRules | None = None) -> list[str]:
    broken = (
        rule for rule in rules_of(knob, table.job, extra) if _is_binding(rule) and np.any(rule.broken(table))
    )
    return [rule.reason.format(job=table.job) for rule in broken]


def _is_binding(rule: Rule) -> bool:
    return rule.twin is None and not rule.ran_before
