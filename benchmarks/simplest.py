"""Checks that no preset's predicted winner has a difference from its baseline that is worth under 1%.

    python benchmarks/simplest.py [PART_OF_A_NAME]

It tries every subset of up to three differences, one config at a time, and shares no code with the study's
own walk back. The exit status is 1 if one of them could be dropped.
"""

import sys
import tempfile
from itertools import combinations
from pathlib import Path

from autotune.knobs.config import Config
from autotune.models.presets import PRESETS, preset
from autotune.options import Options
from autotune.predictor.predict import predict_config
from autotune.search.problem import SearchProblem
from autotune.space.rules import violations
from autotune.study.plan import plan_study

# A GPU for each 500 million parameters leaves every preset a choice of configs.
PARAMETERS_PER_GPU, LEAST_GPUS, MOST_GPUS = 5e8, 8, 1024


def droppable(problem: SearchProblem, winner: Config, baseline: Config) -> list[tuple[str, ...]]:
    """Returns the sets of knobs that could take the baseline's values for under 1% of the speed."""
    job, software, found = problem.setup.job, problem.setup.software, []
    least = 0.99 * predict_config(job, winner, software).tokens_per_s_per_gpu
    differences = baseline.changes(winner)
    for names in (names for count in (1, 2, 3) for names in combinations(differences, count)):
        config = winner.but(**{name: differences[name] for name in names})
        if config == winner or set(config.unvalidated) - set(winner.unvalidated):
            continue
        if not violations(job, software, config):
            result = predict_config(job, config, software).result()
            if result.speed > least and problem.candidates.budget.admits(result) and problem.in_space(config):
                found.append(names)
    return found


def main(part: str = "") -> int:
    failed, conceded = 0, []
    for name in PRESETS:
        if part not in name:
            continue
        gpus = LEAST_GPUS
        while gpus < min(preset(name).model.parameters / PARAMETERS_PER_GPU, MOST_GPUS):
            gpus *= 2
        with tempfile.TemporaryDirectory() as folder:
            problem = plan_study(Options(name, gpus, backend="predict", out=Path(folder) / "study"))
        winner, baseline, candidates = problem.predicted_winner, problem.baseline(), problem.candidates
        ours, theirs = (
            predict_config(problem.setup.job, config, problem.setup.software).tokens_per_s_per_gpu
            for config in (winner, baseline)
        )
        conceded.append(1 - ours / candidates.speed[candidates.fits].max())
        needless = droppable(problem, winner, baseline)
        failed += bool(needless)
        print(
            f"{name:<20}{gpus:>5} GPUs {len(winner.changes(baseline)):>3} differences, "
            f"gain {ours / theirs - 1:5.1%}, {conceded[-1]:5.1%} behind the fastest  {needless or ''}",
            flush=True,
        )
    print(f"{failed} of {len(conceded)} winners have a needless difference.")
    print(f"The most speed given up is {max(conceded):.1%}.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) < 3 else __doc__)
