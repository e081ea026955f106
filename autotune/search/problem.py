"""One search: its candidates, its baseline, and which configs may win."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

import numpy as np

from autotune.errors import InputError
from autotune.knobs.config import Config
from autotune.knobs.knob import spell_value
from autotune.knobs.table import ConfigTable
from autotune.options import Options
from autotune.predictor.predict import load_peak_gib
from autotune.records.result import Point
from autotune.records.study import Setup, Trial
from autotune.request import Request, measure_on
from autotune.search import holding
from autotune.search.baseline import hand_tuned
from autotune.search.freer import resume_of
from autotune.search.scope import Scope, scope_of
from autotune.space.candidates import PROJECTED_MEMORY_DOUBT, Candidates
from autotune.space.legal import LegalConfigs, contains, legal_configs
from autotune.space.precision import shallow_enough
from autotune.space.pruning import candidates_for_any_budget, select_candidates
from autotune.space.rules import violations
from autotune.storage.identity import search_id


@dataclass(frozen=True)
class SearchProblem:
    setup: Setup
    candidates: Candidates
    in_space: Callable[[Config], bool]  # the candidates are only a part of the space
    users_baseline: Config | None
    users_baseline_can_win: bool
    notes: tuple[str, ...] = ()  # sentences to announce
    asked: tuple[Request, Options] | None = None  # to ask the same of other jobs
    projections: tuple[Trial, ...] = ()  # of a study on fewer GPUs, which this one confirms
    for_any_budget: Candidates | None = None  # of a predicted study, before its own budget narrows them

    @property
    def projected(self) -> list[Trial]:
        return [trial for trial in self.projections if trial.searched]

    def eligible(self, config: Config) -> bool:
        return self.users_baseline_can_win if config == self.users_baseline else self.in_space(config)

    def fits(self, point: Point) -> bool:
        """The user's own config needs no margin, since they run it already."""
        budget = self.setup.budget if point.config == self.users_baseline else self.candidates.budget
        return budget.admits(point.result)

    def baseline(self, points: Sequence[Point] = ()) -> Config | None:
        return self.users_baseline or hand_tuned(self.candidates, [*self.projected, *points])


def basic_setup(request: Request) -> Setup:
    """As much of a study's setup as tells its folder."""
    return Setup(
        job=request.job,
        autotune_version=version("megatron-autotune"),
        backend=request.resources.backend,
        software=request.software,
        versions=request.resources.versions,
        python=request.resources.python,
        budget=request.budget,
        script=request.script,
        env=dict(request.env),
    )


def prepare(request: Request, options: Options, earlier: Sequence[Trial] = ()) -> SearchProblem:
    """`earlier` are the trials that the study's folder holds."""
    job, software, scope = request.job, request.software, scope_of(request, options)
    space, rules, users, max_depth = scope.space, scope.rules, scope.baseline, scope.max_depth
    measured = request.resources.backend != "predict"
    legal = _legal_configs(request, scope)
    exclusions = list(legal.exclusions)
    if legal.passes.table.micro_batches.max() > max_depth and not legal.updates.table.full_precision.all():
        exclusions.append(f"16-bit gradients round too much away over more than {max_depth} micro batches.")
    setup = basic_setup(request).but(
        space=space.name,
        fixed={name: spell_value(value) for name, value in request.fixed.items()},
        candidates=len(legal),
        exclusions=tuple(exclusions),
        target=scope.target,
        seed=options.seed,
        checkpoint=options.checkpoint,
        measure_on=measure_on(options, job.gpus),
        baseline_is_users=users is not None,
        user_arguments=request.user_arguments,
        ignored_knobs=tuple(request.ignored),
        saved_under=holding.saved_under(request),
        lowered_by_user=scope.lowered_by_user,
        search_id=search_id(job, request.budget_text, space, scope.target, users, earlier),
    )
    can_win = (
        users is not None
        and users == users.but(**space.fixed)
        and not violations(job, software, users, rules)
    )
    if measured:
        candidates = select_candidates(legal, request.budget, max_depth=max_depth, measured=True)
    else:
        candidates = candidates_for_any_budget(legal, request.budget, job.gpu.memory_gib, max_depth)
    setup = setup.but(
        candidates=len(legal) + candidates.second_round, resume=resume_of(request, options, scope, candidates)
    )
    fewer = resumable(candidates, scope.target)
    if fewer.fits.sum() < candidates.fits.sum():
        reason = "Some configs would train, but run out of memory when they load a checkpoint."
        setup = setup.but(exclusions=(*setup.exclusions, reason))
    candidates = fewer
    if not measured:
        candidates = candidates.with_margin().without_marginal_gains()
    elif setup.projects:
        candidates = candidates.with_margin(PROJECTED_MEMORY_DOUBT)

    @cache
    def in_space(config: Config) -> bool:
        if candidates.table.find(config) is not None:
            return True
        shallow = shallow_enough(ConfigTable.of(job, software, [config]), max_depth).all()
        return bool(shallow) and contains(job, software, space, rules, config)

    return SearchProblem(
        setup,
        candidates,
        in_space,
        users,
        can_win,
        scope.notes,
        (request, options),
        for_any_budget=None if measured else fewer,
    )


def _legal_configs(request: Request, scope: Scope) -> LegalConfigs:
    try:
        return legal_configs(request.job, request.software, scope.space, scope.rules)
    except InputError as error:
        why = [str(error)]
        if scope.held and request.checkpoint:
            why.append(
                f"So that the checkpoint in {request.checkpoint.folder} resumes, these keep your values: "
                f"{', '.join(scope.held)}. If it need not resume, pass --new-run."
            )
        if scope.held_for_routing:
            why.append(
                "So that your experts drop the same tokens, these keep your values unless --fix changes "
                f"them: {', '.join(scope.held_for_routing)}."
            )
        raise InputError(" ".join(why)) from None


def resumable(candidates: Candidates, target: str | None) -> Candidates:
    """Without the configs that train but could not load a checkpoint, save any leaner than all that can."""
    card_gib, memory = candidates.table.job.gpu.memory_gib, candidates.memory
    resumes = load_peak_gib(candidates.table) <= card_gib
    leanest_gib = memory[resumes & candidates.host_fits].min(initial=np.inf)
    stranded = ~resumes & (leanest_gib <= memory) & (memory <= card_gib)
    return candidates.take(np.flatnonzero(~stranded)) if target != "bridge" and stranded.any() else candidates
