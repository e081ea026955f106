"""A study's options, checked before anything is run or written."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.cluster.interpreter import refuse_hidden_transformer_engine
from autotune.errors import AutotuneError, InputError, unknown_name
from autotune.options import Options
from autotune.records.study import Setup
from autotune.request import Request, resolve
from autotune.search.optuna_samplers import OPTUNA_SAMPLERS
from autotune.search.problem import SearchProblem, basic_setup, prepare
from autotune.storage.identity import default_folder
from autotune.storage.study_dir import check_folder, load_study
from autotune.study.continuing import as_stored, under_first_settings
from autotune.study.trial_plan import learned_startup_s
from autotune.study.two_stages import in_two_stages
from autotune.units import parse_duration

DEFAULT_TRIALS = 16
CONFIRMING_TRIALS = 6  # after a study on fewer GPUs: the baseline, the best three, and two for surprises
MAX_TRIALS = 10_000
MAX_SEED = 2**31 - 1
SAMPLERS = ("guided", *OPTUNA_SAMPLERS)


@dataclass(frozen=True, kw_only=True)
class StudyPlan:
    request: Request
    problem: SearchProblem
    folder: Path
    trials: int
    sampler: str
    confirm: bool
    reuse_processes: bool
    time_budget_s: float | None
    startup_timeout_s: float | None
    step_timeout_s: float | None
    startup_s: float | None = None  # what a launch took in this study's earlier trials

    @property
    def setup(self) -> Setup:
        return self.problem.setup


def plan_study(options: Options) -> StudyPlan:
    trials, sampler = DEFAULT_TRIALS if options.trials is None else options.trials, options.sampler.lower()
    if not 1 <= trials <= MAX_TRIALS:
        raise InputError(f"--trials must be from 1 to {MAX_TRIALS:,}, not {trials:,}.")
    if not 0 <= options.seed <= MAX_SEED:
        raise InputError(f"--seed must be from 0 to {MAX_SEED:,}, not {options.seed:,}.")
    if sampler not in SAMPLERS:
        raise unknown_name("sampler", sampler, SAMPLERS)
    time_budget_s, startup_timeout_s, step_timeout_s = (
        None if text is None else parse_duration(text)
        for text in (options.time_budget, options.startup_timeout, options.step_timeout)
    )
    request = _on_first_stack(_as_first_read(resolve(options), options), options)
    setup = basic_setup(request)
    folder = _folder(options, setup)
    stored = check_folder(folder, setup)
    chose_python = stored or options.python or options.command or request.resources.python
    if setup.backend == "cuda" and not (chose_python or setup.software.transformer_engine):
        refuse_hidden_transformer_engine()
    if stored and setup.backend != "predict":  # so that its trials stay comparable
        why = f"The study in {folder} began without it; another --out starts one with it."
        request = request.ignoring(dict.fromkeys(stored.setup.ignored_knobs, why))
        request = under_first_settings(request, stored)
    problem = prepare(request, options, stored.trials if stored else ())
    problem = in_two_stages(problem, stored, options, folder)
    if problem.projected and options.trials is None:
        trials = CONFIRMING_TRIALS
    return StudyPlan(
        request=request,
        problem=problem,
        folder=folder,
        trials=trials,
        sampler=sampler,
        confirm=options.confirm,
        reuse_processes=options.reuse_processes,
        time_budget_s=time_budget_s,
        startup_timeout_s=startup_timeout_s,
        step_timeout_s=step_timeout_s,
        startup_s=learned_startup_s(stored.trials) if stored else None,
    )


def _folder(options: Options, setup: Setup) -> Path:
    return Path(options.out).expanduser() if options.out else default_folder(setup)


def _on_first_stack(request: Request, options: Options) -> Request:
    """A stored study continues in the interpreter that it began in, whichever is on the PATH now."""
    setup = basic_setup(request)
    if options.python or options.command or setup.backend == "predict":
        return request
    for folder in _likely_folders(options, setup):
        with suppress(AutotuneError):  # damaged, or its interpreter is gone: `check_folder` has the last word
            stored = load_study(folder).setup
            if stored.python != setup.python and stored.backend == setup.backend:
                earlier = as_stored(resolve(replace(options, python=stored.python or sys.executable)), stored)
                if _folder(options, basic_setup(earlier)) == folder:
                    return earlier
    return request


def _as_first_read(request: Request, options: Options) -> Request:
    """An earlier release may have stored this study under another identity, and so another folder name."""
    for folder in _likely_folders(options, basic_setup(request)):
        with suppress(AutotuneError):  # `check_folder` reports a damaged one
            earlier = as_stored(request, load_study(folder).setup)
            if _folder(options, basic_setup(earlier)) == folder:
                return earlier
    return request


def _likely_folders(options: Options, setup: Setup) -> list[Path]:
    """The study's own folder if it exists, or else those whose names differ only in the digest."""
    usual = _folder(options, setup)
    if usual.exists():
        return [usual]
    return [] if options.out else sorted(Path().glob(usual.name.rpartition("-")[0] + "-*"))
