"""Checks a study's options and finds its folder, before anything is run or written."""

from dataclasses import replace

from autotune.cluster.interpreter import refuse_hidden_transformer_engine
from autotune.errors import InputError, unknown_name
from autotune.options import Options
from autotune.request import resolve
from autotune.search.from_log import corrected
from autotune.search.optuna_samplers import OPTUNA_SAMPLERS
from autotune.search.problem import SearchProblem, basic_setup, prepare
from autotune.storage.study_dir import check_folder
from autotune.study.continuing import as_first_asked, folder_of, under_first_settings
from autotune.study.trust import check_formulas, require_formulas

MAX_TRIALS = 10_000
MAX_SEED = 2**31 - 1
SAMPLERS = ("guided", *OPTUNA_SAMPLERS)


def plan_study(options: Options) -> SearchProblem:
    _check(options)
    request = as_first_asked(resolve(options))
    if request.options.fewer_gpus(request.job.gpus):
        request = require_formulas(request, "--measure-on")
    elif request.resources.backend == "predict":
        request = check_formulas(request)
    setup, folder = basic_setup(request), folder_of(request)
    stored = check_folder(folder, setup)
    chose_python = stored or options.python or options.command or request.resources.python
    if setup.backend == "cuda" and not (chose_python or setup.software.transformer_engine):
        refuse_hidden_transformer_engine()
    if stored and setup.runs_trials:  # new trials must stay comparable with the stored ones
        why = f"The study in {folder} began without it; another --out starts one with it."
        request = request.ignoring(dict.fromkeys(stored.setup.ignored_knobs, why))
        request = under_first_settings(request, stored)
    earlier = stored.trials if stored else ()
    problem = replace(prepare(corrected(request, earlier), earlier), folder=folder)

    # A study on fewer GPUs stores the command that confirms it. The full-size study loads its trials.
    if problem.setup.projects:
        if stored and not stored.setup.projects and any(trial.searched for trial in stored.trials):
            raise InputError(
                f"{folder} holds trials at full size, which projections would only hide. "
                "Leave out --measure-on to continue those, or choose another --out."
            )
        return replace(problem, setup=problem.setup.but(confirm_command=_confirm_command(problem)))
    if stored:
        return replace(problem, projections=stored.trials if stored.setup.projects else stored.projections)
    return problem


def _check(options: Options) -> None:
    if options.trials is not None and not 1 <= options.trials <= MAX_TRIALS:
        raise InputError(f"--trials must be from 1 to {MAX_TRIALS:,}, not {options.trials:,}.")
    if not 0 <= options.seed <= MAX_SEED:
        raise InputError(f"--seed must be from 0 to {MAX_SEED:,}, not {options.seed:,}.")
    if options.sampler.lower() not in SAMPLERS:
        raise unknown_name("sampler", options.sampler.lower(), SAMPLERS)
    for name in ("time_budget", "startup_timeout", "step_timeout"):
        options.seconds(name)  # raises for a bad duration


def _confirm_command(problem: SearchProblem) -> tuple[str, ...]:
    setup = problem.setup
    full_size = replace(
        problem.request.options,
        measure_on=None,
        trials=None,
        time_budget=None,
        sampler="guided",
        confirm=True,
        gpus=setup.job.gpus,
        gpus_per_node=setup.job.gpus_per_node,
        fix=tuple(f"{name}={value}" for name, value in setup.fixed.items()),
        out=problem.folder.absolute(),
        command=setup.script.command if setup.script else (),
    )
    return ("autotune", *full_size.shortest_command_line())
