"""Compares a real `cpu` study with an exhaustive, repeated sweep of the same small space.

    python benchmarks/exhaustive.py

It needs a quiet machine. Its speeds are a CPU's, and say nothing about GPUs.
"""

import json
import math
import sys
import tempfile
from itertools import count
from pathlib import Path
from statistics import fmean, variance

from scipy.special import stdtrit

from autotune.study.lab import Order
from autotune.study.measure import RankBench
from autotune.study.request import StudyRequest
from autotune.study.run import require_winner, run_study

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


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model, space = Path(scratch, "model.json"), Path(scratch, "space.json")
        model.write_text(json.dumps(MODEL))
        space.write_text(json.dumps({"knobs": SPACE}))
        flags = {"gpus": 2, "backend": "cpu", "seq_length": 64, "global_batch_size": 64}
        request = StudyRequest.of(model=str(model), space=space, out=Path(scratch, "study"), **flags)
        study = run_study(request)
        table, numbers = request.contest.field.table, count(1000)
        bench = RankBench(request, lambda number, progress: None)
        whole = {table.config(row): [] for row in range(len(table))}
        short = {}
        for round_ in range(ROUNDS):
            for config, seconds in whole.items():
                seconds.append(bench.measure(next(numbers), Order(config, "repeat"))[0].step_time_s)
                if round_ == ROUNDS // 2:
                    short[config] = bench.measure(next(numbers), Order(config, "search"))[0]

    spread = math.sqrt(fmean(variance(seconds) / fmean(seconds) ** 2 for seconds in whole.values()))
    quantile = stdtrit(len(whole) * (ROUNDS - 1), 0.975)
    print(f"A full-batch step varies by {spread:.1%} between runs.")
    print(f"{'config':<34}{'full batch':>11}{'extrapolated':>14}{'off by':>8}{'noise':>8}")
    misses = 0
    for config, seconds in sorted(whole.items(), key=lambda item: fmean(item[1])):
        result = short[config]
        off = result.step_time_s / fmean(seconds) - 1
        noise = quantile * math.sqrt(spread**2 * (1 + 1 / ROUNDS) + result.noise**2)
        misses += abs(off) > noise or not result.extrapolated
        print(f"{config!s:<34}{fmean(seconds):>9.3f} s{result.step_time_s:>12.3f} s{off:>+8.1%}{noise:>8.1%}")
    winner = require_winner(study).config
    behind = fmean(whole[winner]) / min(map(fmean, whole.values())) - 1
    tie = quantile * spread * math.sqrt(2 / ROUNDS)
    searched = sum(trial.searched for trial in study.trials)
    print(
        f"In {searched} trials the study chose `{winner}`: {behind:.1%} behind the best; a tie is {tie:.1%}."
    )
    print(f"{len(whole) - misses} of {len(whole)} extrapolations are within noise (95% intervals).")
    sys.exit(bool(misses or behind > tie))


if __name__ == "__main__":
    main()
