"""Describes what a request gives a search to work on: the predicted candidates, and which configs may win."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np

from autotune.errors import InputError
from autotune.knobs.config import Config
from autotune.knobs.knob import spell_value
from autotune.knobs.table import ConfigTable
from autotune.predictor.predict import load_peak_gib
from autotune.records.result import Budget, Point
from autotune.records.resume import Checkpoint, Gain, Resume
from autotune.records.start import Start
from autotune.records.study import Setup, Trial
from autotune.search import holding
from autotune.search.baseline import default_baseline
from autotune.search.request import Request
from autotune.search.simplest import predicted_winner, winners_by_budget
from autotune.search.smallest_change import smallest_changes
from autotune.space.candidates import PROJECTED_MEMORY_DOUBT, Candidates
from autotune.space.legal import LegalConfigs, contains, legal_configs
from autotune.space.precision import shallow_enough
from autotune.space.pruning import candidates_for_any_budget, select_candidates
from autotune.space.rules import violations
from autotune.storage.identity import search_id
from autotune.trainers.registry import adapter_of

DEFAULT_TRIALS = 16
CONFIRMING_TRIALS = 6  # after a study on fewer GPUs: the baseline, the best three, and two for surprises


@dataclass(frozen=True, kw_only=True)
class SearchProblem:
    request: Request
    setup: Setup
    candidates: Candidates
    in_space: Callable[[Config], bool]  # the candidates are only a part of the space
    for_any_budget: Candidates | None = None  # a predicted study's candidates, before its budget narrows them
    folder: Path = Path()
    earlier: tuple[Trial, ...] = ()  # the trials that the folder held when this command began
    projections: tuple[Trial, ...] = ()  # the trials on fewer GPUs that this study confirms
    starts: tuple[Start, ...] = ()  # as in `Recommendation`

    @property
    def projected(self) -> list[Trial]:
        return [trial for trial in self.projections if trial.searched]

    @property
    def trial_limit(self) -> int:
        return self.request.options.trials or (CONFIRMING_TRIALS if self.projected else DEFAULT_TRIALS)

    @cached_property
    def _users_config_can_win(self) -> bool:
        """The user's own config may lie outside the space, and can win unless their flags rule it out."""
        request, users = self.request, self.request.baseline
        if users is None or request.ran_out_of_memory or users != users.but(**request.space.fixed):
            return False
        return not violations(request.job, request.software, users, request.rules)

    def with_budget(self, budget: Budget) -> "SearchProblem":
        return replace(
            self,
            request=replace(self.request, budget=budget),
            setup=self.setup.but(budget=budget),
            candidates=replace(self.candidates, budget=budget),
        )

    def eligible(self, config: Config) -> bool:
        return self._users_config_can_win if config == self.request.baseline else self.in_space(config)

    def fits(self, point: Point) -> bool:
        """The user's own config needs no memory margin, since they already run it."""
        budget = self.setup.budget if point.config == self.request.baseline else self.candidates.budget
        return budget.admits(point.result)

    def baseline(self, points: Sequence[Point] = ()) -> Config | None:
        return (
            self.request.baseline
            or self._stored_baseline
            or default_baseline(self.candidates, [*self.projected, *points])
        )

    @cached_property
    def _stored_baseline(self) -> Config | None:
        """A search that began under other rules for the default baseline keeps the one that it measured."""
        own = [t for t in self.earlier if t.role == "baseline" and t.search_id == self.setup.search_id]
        fitted = [trial.config for trial in own if self.setup.budget.admits(trial.result)]
        if not (fitted and self.setup.runs_trials):
            return None
        return None if own[0].config == default_baseline(self.candidates, self.projected) else fitted[-1]

    @cached_property
    def predicted_winners(self) -> list[tuple[float, Config]]:
        """Each winner of a predicted study, with the least budget at which it wins."""
        if self.request.ran_out_of_memory:
            return smallest_changes(self.request, self.for_any_budget or self.candidates)
        own = self.request.baseline if self._users_config_can_win else None
        return winners_by_budget(self.request, self.for_any_budget or self.candidates, own)

    @cached_property
    def fastest(self) -> Config | None:
        """The config that a predicted study would choose had the run not run out of memory."""
        found = predicted_winner(
            self.request, self.candidates.with_margin() if self.setup.runs_trials else self.candidates
        )
        return found.table.config(0) if found else None

    @property
    def predicted_winner(self) -> Config | None:
        within = [config for gib, config in self.predicted_winners if gib <= self.setup.budget.memory_gib]
        return within[-1] if within else None


def basic_setup(request: Request) -> Setup:
    """Returns the part of a study's setup that decides its folder."""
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


def prepare(request: Request, earlier: Sequence[Trial] = ()) -> SearchProblem:
    """Lists and predicts the candidates. `earlier` are the trials that the study's folder holds."""
    job, software, options = request.job, request.software, request.options
    space, max_depth, legal = request.space, request.max_depth, _legal_configs(request)
    setup = basic_setup(request).but(
        space=space.name,
        fixed={name: spell_value(value) for name, value in request.fixed.items()},
        target=request.target,
        seed=options.seed,
        checkpoint=options.checkpoint,
        measure_on=options.fewer_gpus(job.gpus),
        baseline_is_users=request.baseline is not None,
        user_arguments=request.user_arguments,
        ignored_knobs=tuple(request.ignored),
        saved_under=holding.saved_under(request),
        lowered_by_user=request.lowered_by_user,
        log_notes=tuple(request.log.sentences()) if request.log else (),
        ran_out_of_memory=request.ran_out_of_memory,
        search_id=search_id(job, options.budget_text, space, request.target, request.baseline, earlier),
    )
    if setup.runs_trials:
        found = select_candidates(legal, request.budget, max_depth=max_depth, measured=True)
        kept, for_any_budget = resumable(found, request.target), None
        candidates = kept.with_margin(PROJECTED_MEMORY_DOUBT) if setup.projects else kept
    else:
        found = candidates_for_any_budget(legal, request.budget, job.gpu.memory_gib, max_depth)
        kept = for_any_budget = resumable(found, request.target)
        candidates = kept.with_margin()
    exclusions = list(legal.exclusions)
    if legal.passes.table.micro_batches.max() > max_depth and not legal.updates.table.full_precision.all():
        exclusions.append(
            f"16-bit gradients lose too much to rounding over more than {max_depth} micro batches."
        )
    if kept.fits.sum() < found.fits.sum():
        exclusions.append("Some configs would train, but run out of memory when they load a checkpoint.")

    @cache
    def in_space(config: Config) -> bool:
        if candidates.table.find(config) is not None:
            return True
        shallow = shallow_enough(ConfigTable.of(job, software, [config]), max_depth).all()
        return bool(shallow) and contains(job, software, space, request.rules, config)

    resume, count = _resume_of(request, found), len(legal) + found.second_round
    return SearchProblem(
        request=request,
        setup=setup.but(candidates=count, exclusions=tuple(exclusions), resume=resume),
        candidates=candidates,
        in_space=in_space,
        for_any_budget=for_any_budget,
        earlier=tuple(earlier),
    )


def _legal_configs(request: Request) -> LegalConfigs:
    space, rules = request.space, request.rules
    try:
        return legal_configs(request.job, request.software, space, rules)
    except InputError as error:
        why, (held, held_for_routing) = [str(error)], holding.worth_naming(request)
        if held and request.checkpoint:
            why.append(
                f"So that the checkpoint in {request.checkpoint.folder} resumes, these keep your values: "
                f"{', '.join(held)}. If it need not resume, pass --new-run."
            )
        if held_for_routing:
            why.append(
                "So that your experts drop the same tokens, these keep your values unless --fix changes "
                f"them: {', '.join(held_for_routing)}."
            )
        raise InputError(" ".join(why)) from None


def _resume_of(request: Request, candidates: Candidates) -> Resume | None:
    """Returns the knobs that the user's checkpoint pins, and the predicted gain from freeing them."""
    if request.users_config is None:
        return None
    checkpoint, (held, held_for_routing) = request.checkpoint, holding.worth_naming(request)
    resume = Resume(checkpoint=checkpoint, held=held, held_for_routing=held_for_routing)
    if checkpoint is None or not held or request.model_is_unknown:
        return resume
    pinned = predicted_winner(request, candidates)

    def gain(other: Checkpoint | None) -> Gain | None:
        try:
            freer = replace(request, checkpoint=other)
            best = predicted_winner(freer, freer.quick_candidates(candidates.budget))
        except InputError:
            return None
        if best is None:
            return None
        speed = max(float(best.speed[0] / pinned.speed[0]) - 1, 0.0) if pinned else None
        return Gain(config=best.table.config(0), speed=speed)

    resaved = checkpoint.resaved()
    return resume.but(as_new_run=gain(None), if_resaved=resaved and gain(resaved))


def resumable(candidates: Candidates, target: str | None) -> Candidates:
    """Drops the configs that would train, but run out of memory while they load a checkpoint.

    Those that need less memory than every config that can load one are kept, as a last resort.
    """
    if not adapter_of(target).doubles_moments_on_load:
        return candidates
    card_gib, memory = candidates.table.job.gpu.memory_gib, candidates.memory
    resumes = load_peak_gib(candidates.table) <= card_gib
    leanest_gib = memory[resumes & candidates.host_fits].min(initial=np.inf)
    stranded = ~resumes & (leanest_gib <= memory) & (memory <= card_gib)
    return candidates.take(np.flatnonzero(~stranded)) if stranded.any() else candidates
