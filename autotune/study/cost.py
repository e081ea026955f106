"""What a study is predicted to cost, before it runs and once trials have shown how long a launch takes."""

from autotune.knobs.config import Config
from autotune.records.study import Setup
from autotune.study import resume_check
from autotune.study.checks import pending_checks
from autotune.study.plan import StudyPlan
from autotune.study.ranking import MAX_FINALISTS
from autotune.study.trial_plan import STARTUP_S, can_stay, predicted_wall_s, request_for, runs_apart
from autotune.study.trial_spec import TrialSpec

# A guess at the process groups, the build and cached kernels of a trial in reused processes.
REBUILD_S = {"cuda": 10.0, "cpu": 1.0}


def likely_winner(plan: StudyPlan) -> Config:
    candidates = plan.problem.candidates
    row = candidates.fastest(candidates.fits)
    return candidates.table.config(candidates.memory.argmin() if row is None else row)


def predicted_cost_s(plan: StudyPlan, startup_s: float | None = None) -> tuple[float, float]:
    """Seconds of one search trial, and of the rest: the confirmation, and the launches that trials share."""
    setup, config = plan.setup, likely_winner(plan)
    request, device = request_for(setup, TrialSpec(config, "search")), setup.software.device
    launch_s = each_s = startup_s or plan.startup_s or STARTUP_S[device]
    if plan.reuse_processes and can_stay(request, setup):
        each_s = min(launch_s, REBUILD_S[device])
    confirm_s = predicted_confirm_s(setup, config, each_s) if plan.confirm else 0.0
    # One launch for the search and one for the winner. A baseline may need its own, for each of its runs.
    baseline = plan.problem.baseline()
    launches = 2 + (1 + plan.confirm if baseline and runs_apart(setup, baseline, config) else 0)
    resume_s = predicted_resume_s(setup, config, launch_s) if plan.confirm else 0.0
    return predicted_wall_s(request, each_s), confirm_s + resume_s + launches * (launch_s - each_s)


def predicted_resume_s(setup: Setup, config: Config, launch_s: float | None = None) -> float:
    """Returns the seconds of the resume check, each of whose trials starts new processes."""
    specs = resume_check.planned(setup, config)
    return sum(predicted_wall_s(request_for(setup, spec), launch_s) for spec in specs)


def predicted_confirm_s(setup: Setup, config: Config, startup_s: float | None = None) -> float:
    """With one round of repeats. There is a second only where that leaves the order in doubt."""
    specs = [TrialSpec(config, "repeat")] * MAX_FINALISTS + pending_checks(setup, [], config)
    return sum(predicted_wall_s(request_for(setup, spec), startup_s) for spec in specs)
