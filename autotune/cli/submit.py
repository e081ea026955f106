"""`--slurm` checks the study on the login node, and then queues the same command."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from autotune.cli import briefing
from autotune.cluster.sbatch import submit_study
from autotune.errors import NothingFitsError
from autotune.launch.start_server import StartServers
from autotune.options import Options
from autotune.report.terminal import Terminal
from autotune.search.problem import SearchProblem
from autotune.storage.identity import default_folder
from autotune.storage.study_dir import check_job_of_folder
from autotune.study.nothing_fits import advise
from autotune.study.plan import plan_study
from autotune.study.start_winner import with_started_winner
from autotune.units import parse_size


class BatchJob(NamedTuple):
    account: str | None
    partition: str | None
    time_limit: str | None
    sbatch_options: tuple[str, ...]


def submit(
    terminal: Terminal, options: Options, batch: BatchJob, dry_run: bool, servers: StartServers
) -> None:
    # A typo must not wait in the queue. The nodes' sizes are unknown here, so budgets are only parsed.
    for text in filter(None, (options.memory_budget, options.host_memory_budget)):
        parse_size(text, whole=1.0)
    problem = plan_study(
        replace(options, memory_budget=None, host_memory_budget=None, out=None, backend="predict")
    )
    job = problem.setup.job
    folder = Path(options.out or f"{default_folder(problem.setup)}-slurm").expanduser().absolute()
    for warning in problem.request.all_warnings:
        terminal.say(warning, "yellow")
    if options.backend != "cpu":
        terminal.say(
            f"Job: {job}" + ("" if options.gpu_type else " (the GPU type is a guess until the job starts)")
        )
        briefing.announce_cost(terminal, problem)
        _refuse_unless_something_fits(options, problem)
    check_job_of_folder(folder, problem.setup)
    if options.backend != "cpu" and not dry_run:
        _start_predicted_winner(terminal, problem, servers)
    # A job that finds no GPU must fail, not predict.
    queued = replace(options, out=folder, backend="cuda" if options.backend == "auto" else options.backend)
    if options.command:  # Inside the job, the command would see the study's allocation instead of its own.
        queued = replace(queued, gpus=job.gpus, gpus_per_node=job.gpus_per_node)
    answer = submit_study(
        queued.command_line(),
        folder,
        gpus=problem.setup.trial_gpus,
        gpus_per_node=min(job.gpus_per_node, problem.setup.trial_gpus),
        backend=options.backend,
        dry_run=dry_run,
        **batch._asdict(),
    )
    if dry_run:
        terminal.say(f"{answer}\nDry run: nothing was submitted.")
        return
    terminal.say(
        f"Submitted batch job {answer}. It writes to {folder}; its output is slurm-{answer}.log there."
    )


def _start_predicted_winner(terminal: Terminal, problem: SearchProblem, servers: StartServers) -> None:
    """The job's trials choose the real winner, so this only tells of a fault before the wait in the queue."""
    if starts := with_started_winner(problem, lambda each: each.predicted_winner, servers).starts:
        terminal.say(f"Predicted winner: {starts[-1].config}")
    for start in starts:
        terminal.say(f"  {start}", "" if start.status == "started" else "yellow")


def _refuse_unless_something_fits(options: Options, problem: SearchProblem) -> None:
    """Compares with the whole GPU and not the budget, since trials may find the prediction too high."""
    if problem.setup.cannot_predict:
        return
    job, least_gib = problem.setup.job, problem.candidates.memory.min()
    if least_gib > job.gpu.memory_gib:
        guess = (
            "" if options.gpu_type else f"If the nodes have other GPUs than {job.gpu_type}, pass --gpu-type."
        )
        lines = filter(None, [*advise(problem, []), guess])
        raise NothingFitsError("\n  ".join(["No config is predicted to fit, so nothing was queued.", *lines]))
