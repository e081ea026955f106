"""Compares a real `cpu` study with an exhaustive, repeated sweep of the same small space.

    python benchmarks/exhaustive.py

It needs a quiet machine. Its speeds are a CPU's, and say nothing about GPUs.
"""

import json
import math
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median, variance

from scipy.special import stdtrit

from autotune.knobs.config import Config
from autotune.launch.runner import TrialRunner
from autotune.options import Options
from autotune.search.problem import SearchProblem
from autotune.study.measured import step_times
from autotune.study.plan import plan_study
from autotune.study.run import require_winner, run_study
from autotune.study.trial_spec import TIMED_PAIRS, TrialSpec, longest_step_s, request_for
from autotune.trials.step_time import fit_step_time

MODEL = {"model_type": "esm", "position_embedding_type": "rotary", "vocab_size": 33, "num_hidden_layers": 2}
MODEL |= {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 512}
MODEL |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
SPACE = {
    "pipeline_model_parallel_size": [1, 2],
    "micro_batch_size": [1, 2],
    "recompute_granularity": [None, "full"],
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
ROUNDS = 3


def whole_and_extrapolated(study: SearchProblem, runner: TrialRunner, config: Config) -> tuple[float, float]:
    """A study's own short trial, with whole steps between its steps, so that drift hits both alike."""
    request, whole = (
        request_for(study.setup, TrialSpec(config, "search")),
        config.micro_batches(study.setup.job),
    )
    short, long = request.timed_steps[:2]
    assert short < long < whole
    mixed = request.but(timed_steps=(short, long, whole) * TIMED_PAIRS, profile=False, measure_memory=False)
    timed = step_times(runner.run(mixed, study.folder / "sweep", longest_step_s(mixed)).reports)
    extrapolated, _, _ = fit_step_time([step for step in timed if step[0] < whole], whole)
    return median(seconds for count, seconds in timed if count == whole), extrapolated


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model, space = Path(scratch, "model.json"), Path(scratch, "space.json")
        model.write_text(json.dumps(MODEL))
        space.write_text(json.dumps({"knobs": SPACE}))
        flags = {"gpus": 2, "backend": "cpu", "seq_length": 64, "global_batch_size": 64}
        problem = plan_study(Options(model=str(model), space=space, out=Path(scratch, "study"), **flags))
        study = run_study(problem)
        runner = TrialRunner(problem.request.resources, problem.setup.job, problem.folder)
        table = problem.candidates.table
        runs = {table.config(row): [] for row in range(len(table))}
        for _ in range(ROUNDS):
            for config, times in runs.items():
                times.append(whole_and_extrapolated(problem, runner, config))

    whole = {config: [seconds for seconds, _ in times] for config, times in runs.items()}
    errors = {config: [guess / seconds - 1 for seconds, guess in times] for config, times in runs.items()}
    quantile = stdtrit(len(runs) * (ROUNDS - 1), 0.975)
    spread = math.sqrt(fmean(variance(seconds) / fmean(seconds) ** 2 for seconds in whole.values()))
    noise = quantile * math.sqrt(fmean(map(variance, errors.values())) / ROUNDS)
    print(f"{'config':<34}{'full batch':>11}{'extrapolation off by':>22}")
    for config in sorted(runs, key=lambda config: fmean(whole[config])):
        print(f"{config!s:<34}{fmean(whole[config]):>9.3f} s{fmean(errors[config]):>+22.1%}")
    within = sum(abs(fmean(each)) <= noise for each in errors.values())
    print(f"{within} of {len(runs)} extrapolations are within the noise of {noise:.1%} (a 95% interval).")
    winner = require_winner(study).config
    behind = fmean(whole[winner]) / min(map(fmean, whole.values())) - 1
    tie = quantile * spread * math.sqrt(2 / ROUNDS)
    searched = sum(trial.searched for trial in study.trials)
    print(
        f"In {searched} trials the study chose `{winner}`: {behind:.1%} behind the best; a tie is {tie:.1%}."
    )
    sys.exit(bool(within < len(runs) or behind > tie))


if __name__ == "__main__":
    main()
