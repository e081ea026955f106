"""The guided sampler against predicted order, on the simulated machines of standin.py."""

from collections.abc import Callable, Iterable
from statistics import fmean

from replay import PredictedOrder, replay
from standin import MACHINES, Machine, Problem

from autotune.job.loading import make_job
from autotune.records.study import Trial
from autotune.search.problem import DEFAULT_TRIALS
from autotune.search.sampler import CandidateSampler, GuidedSampler
from autotune.space.candidates import Candidates
from autotune.space.space import Space, load_space

NEAR = 0.02
SAMPLERS = (GuidedSampler, PredictedOrder)
SWEEP = Space(
    "sweep",
    {
        "attention_backend": ("flash", "unfused"),
        "tensor_model_parallel_size": (1, 2, 4, 8),
        "pipeline_model_parallel_size": (1, 2, 4, 8),
        "micro_batch_size": (1, 2, 4, 8),
        "recompute_granularity": (None, "full"),
        "recompute_method": ("uniform",),
        "recompute_num_layers": (1,),
    },
)


def flagship() -> Problem:
    return Problem(make_job("esm2-15b", 8), load_space("default"), budget_share=0.9, reports_memory=True)


def sweeps() -> list[Problem]:
    """Makes grids of layouts and kernels like the published sweeps, which give no memory figures."""
    jobs = [
        ("llama2-7b", 16, 4096),
        ("llama2-13b", 64, 2048),
        ("gpt3-13b", 32, 2048),
        ("llama2-70b", 128, 2048),
    ]
    return [
        Problem(
            make_job(model, gpus, gpu_type="a100-80gb", seq_length=seq_length, global_batch_size=512),
            SWEEP,
            budget_share=1.0,
            reports_memory=False,
        )
        for model, gpus, seq_length in jobs
    ]


def regret(machine: Machine, sampler: Callable[[Candidates], CandidateSampler]) -> float:
    """Returns the regret of the config that seems fastest at the end of a study's search."""
    candidates = machine.problem.candidates
    trials = replay(candidates, sampler(candidates), machine.reveal, trials=DEFAULT_TRIALS)
    fitting = [trial for trial in trials if machine.regret(trial.config) < 1]
    return machine.regret(max(fitting, key=lambda trial: trial.result.speed).config) if fitting else 1.0


def trials_needed(machine: Machine, sampler: Callable[[Candidates], CandidateSampler]) -> int:
    def near_best(trial: Trial) -> bool:
        return machine.regret(trial.config) <= NEAR

    candidates = machine.problem.candidates
    most = len(candidates.table)
    return len(
        replay(candidates, sampler(candidates), machine.reveal, trials=most, exhaustive=True, until=near_best)
    )


def show_row(name: str, by_sampler: Iterable[list[float]], form: str) -> None:
    cells = [f"{figure:>16{form}}" for scores in by_sampler for figure in (fmean(scores), max(scores))]
    print(f"{name:<26}" + "".join(cells), flush=True)


def show_titles(title: str) -> None:
    columns = ("guided: mean", "worst", "in order: mean", "worst")
    print(f"\n{title}\n{'':<26}" + "".join(f"{column:>16}" for column in columns))


def report_standins(seeds: int) -> None:
    cases = [
        (sweeps(), "Trials until one is within 2% of the best, on four grids", trials_needed, ".1f"),
        ([flagship()], f"Regret after at most {DEFAULT_TRIALS} trials, on the flagship", regret, ".1%"),
    ]
    for problems, title, score, form in cases:
        show_titles(f"{title}, {seeds} seeds each (simulated)")
        for name, faults in MACHINES.items():
            machines = (Machine(problem, faults, seed) for seed, problem in enumerate(seeds * problems))
            scores = [[score(machine, sampler) for sampler in SAMPLERS] for machine in machines]
            show_row(name, map(list, zip(*scores, strict=True)), form)
