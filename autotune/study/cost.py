"""Predicts how long a study's trials will take."""

from statistics import median

from autotune.knobs.config import Config
from autotune.records.study import Setup
from autotune.search.problem import SearchProblem
from autotune.study import resume_check
from autotune.study.checkpoint import checkpoint_s
from autotune.study.checks import pending_checks
from autotune.study.projected import as_proxy
from autotune.study.ranking import MAX_FINALISTS
from autotune.study.trial_spec import TrialSpec, can_stay, predicted_step_s, request_for, runs_apart

# A guess at a launch's imports, NCCL set-up, model build and compilation, until a trial has measured them.
STARTUP_S = {"cuda": 90.0, "cpu": 8.0}
# A guess at the set-up time of a trial that reuses the previous trial's processes.
REBUILD_S = {"cuda": 10.0, "cpu": 1.0}


def likely_winner(problem: SearchProblem) -> Config:
    candidates = problem.candidates
    row = candidates.fastest(candidates.fits)
    return candidates.table.config(candidates.memory.argmin() if row is None else row)


def learned_startup_s(problem: SearchProblem) -> float | None:
    """Returns how long a launch took in the study's earlier trials."""
    known = [
        t.result.startup_s for t in problem.earlier if t.result.startup_s and not t.result.reused_processes
    ]
    return median(known) if known else None


def predicted_cost_s(problem: SearchProblem, startup_s: float | None = None) -> tuple[float, float]:
    """Returns the seconds of one search trial, and those of the confirmation and the shared launches."""
    setup, options, config = problem.setup, problem.request.options, likely_winner(problem)
    trial, device = TrialSpec(config, "search"), setup.software.device
    launch_s = each_s = startup_s or learned_startup_s(problem) or STARTUP_S[device]
    if options.reuse_processes and can_stay(request_for(setup, trial), setup):
        each_s = min(launch_s, REBUILD_S[device])
    # The search takes one launch and the winner another. A baseline may need its own for each of its runs.
    baseline = problem.baseline()
    launches = 2 + (1 + options.confirm if baseline and runs_apart(setup, baseline, config) else 0)
    rest_s = launches * (launch_s - each_s)
    if options.confirm:  # this counts one round of repeats, since a second one is rare
        specs = [TrialSpec(config, "repeat")] * MAX_FINALISTS + pending_checks(setup, [], config)
        rest_s += sum(_wall_s(setup, spec, each_s) for spec in specs)
        rest_s += predicted_resume_s(setup, config, launch_s)
    return _wall_s(setup, trial, each_s), rest_s


def predicted_resume_s(setup: Setup, config: Config, launch_s: float | None = None) -> float:
    """Returns the seconds of the resume check, each of whose trials starts new processes."""
    launch_s = launch_s or STARTUP_S[setup.software.device]
    return sum(_wall_s(setup, spec, launch_s) for spec in resume_check.planned(setup, config))


def _wall_s(setup: Setup, spec: TrialSpec, startup_s: float) -> float:
    request = request_for(setup, as_proxy(setup, spec) if setup.measure_on else spec)
    steps = [*request.warmup_steps, *request.timed_steps]
    if request.profile:
        steps.append(min(request.timed_steps))
    disk_s = checkpoint_s(request.job) if request.rehearse and not request.why_no_checkpoint else 0
    if request.checkpoint_format:  # it either writes a checkpoint or reads one
        disk_s = checkpoint_s(request.job) / 2
    return startup_s + sum(predicted_step_s(request, count) for count in steps) + disk_s
