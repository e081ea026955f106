"""From a question and the user's options to the candidates and the baseline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version

from autotune.errors import InputError, unknown_name
from autotune.exports import TARGETS, target_rules
from autotune.knobs import (
    KNOBS,
    Config,
    ExtraRules,
    legal_configs,
    load_space,
    spell_value,
    violations,
)
from autotune.question import Question
from autotune.record import Setup
from autotune.result import Point
from autotune.study.baseline import hand_tuned
from autotune.study.field import Field
from autotune.study.folder import digest


@dataclass(frozen=True)
class Contest:
    """Who may take part in a study, and against whom."""

    setup: Setup
    field: Field
    users_baseline: Config | None
    users_baseline_can_win: bool

    @cached_property
    def _row_of(self) -> Callable[[Config], int | None]:
        return cache(self.field.table.find)

    def eligible(self, config: Config) -> bool:
        if config == self.users_baseline:
            return self.users_baseline_can_win
        return self._row_of(config) is not None

    def baseline(self, points: Sequence[Point] = ()) -> Config | None:
        return self.users_baseline or hand_tuned(self.field, points)


def prepare(question: Question, space_name: str, target: str | None, seed: int) -> Contest:
    job, stack, users = question.job, question.stack, question.baseline
    target = target or ("megatron-lm" if question.user_arguments else None)
    if target is not None and (target := target.lower()) not in TARGETS:
        raise unknown_name("target", target, TARGETS)
    sources = (question.rules, target_rules(target, job) if target else {})
    rules = {name: [rule for source in sources for rule in source.get(name, ())] for name in KNOBS}
    if users and (reasons := violations(job, stack, users)):
        raise InputError(
            f"Your baseline `{users}` is not legal for this job. {' '.join(reasons)} "
            "Pass one that is with --baseline FILE."
        )
    space = load_space(space_name).fix(question.fixed)
    if space.follows_baseline:
        space = space.around(users or _usual_layout(question, rules))
    table, exclusions = legal_configs(job, stack, space, rules)
    values = {name: space.values(name, job) for name in table.columns}
    setup = Setup(
        job=job,
        autotune_version=version("megatron-autotune"),
        backend=question.machine.backend,
        stack=stack,
        versions=question.machine.versions,
        budget=question.budget,
        space=space.name,
        fixed={name: spell_value(value) for name, value in question.fixed.items()},
        candidates=len(table),
        exclusions=tuple(exclusions),
        target=target,
        seed=seed,
        baseline_is_users=users is not None,
        user_arguments=question.user_arguments,
        question=digest([question.budget_text, values, question.fixed, target, users and users.to_dict()]),
    )
    can_win = (
        users is not None
        and users == users.but(**question.fixed)
        and not violations(job, stack, users, rules)
    )
    return Contest(setup, Field.predict(table, question.budget), users, can_win)


def _usual_layout(question: Question, rules: ExtraRules) -> Config:
    """The hand-tuned config, or the leanest where none fits."""
    space = load_space("default").fix(question.fixed)
    field = Field.predict(legal_configs(question.job, question.stack, space, rules).table, question.budget)
    return hand_tuned(field) or field.table.config(field.memory.argmin())
