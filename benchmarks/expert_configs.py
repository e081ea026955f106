"""Compares vendors' best configs with the fastest that fit in `autotune --from RUN --backend predict`.

    python benchmarks/expert_configs.py MODERN.jsonl [PART_OF_AN_ID]

For each run tagged `expert`, with the whole GPU as the budget: is it predicted to fit, does the default space
hold it, and how far is its predicted speed behind the fastest? And what share of its predicted speed does the
default baseline reach? That keeps the run's held knobs, such as its kernels, and chooses the others itself.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from published import read_runs, run_options

from autotune.knobs.config import KNOBS
from autotune.knobs.knob import spell_value
from autotune.predictor.predict import predict_config
from autotune.request import config_to_predict
from autotune.search.baseline import default_baseline
from autotune.space.legal import first_outside
from autotune.space.space import load_space
from autotune.study.plan import plan_study

CLOSE = 0.15


def compare(run, folder):
    plan = plan_study(run_options(run, folder, memory_budget="100%", out=folder / "study"))
    request, candidates = plan.request, plan.candidates
    winner = candidates.fastest(candidates.fits)
    job, software, theirs = request.job, request.software, config_to_predict(request)
    predicted = predict_config(job, theirs, software)
    behind = 1 - predicted.tokens_per_s_per_gpu / candidates.speed[winner]
    misses = []
    if predicted.peak_memory_gib > job.gpu.memory_gib:
        misses.append(f"needs {predicted.peak_memory_gib:.1f} of {job.gpu.memory_gib} GiB")
    space = load_space("default").holding(request.held).around(theirs)
    if outside := first_outside(job, software, space, None, theirs):
        misses.append(f"outside the space by {outside}={spell_value(getattr(theirs, outside))}")
    if behind > CLOSE:
        misses.append("far behind")
    usual = predict_config(job, default_baseline(candidates), software)
    share = usual.tokens_per_s_per_gpu / predicted.tokens_per_s_per_gpu
    print(f"{run['id']:<80}{behind:>7.1%} behind, baseline {share:.2f}  {'; '.join(misses)}", flush=True)
    if misses:
        unheld = {name: KNOBS[name].default for name in theirs.held}
        print(
            f"    theirs: {theirs.but(**unheld)}\n    ours:   {candidates.table.config(winner).but(**unheld)}"
        )
    return not misses, share


def main(path, part=""):
    compared = []
    for run in read_runs(path):
        if "expert" in run["scores"] and part in run["id"]:
            with tempfile.TemporaryDirectory() as folder:
                compared.append(compare(run, Path(folder)))
    passed, shares = zip(*compared, strict=True)
    print(f"{sum(passed)} of {len(passed)} fit, lie in the space and are within {CLOSE:.0%} of the fastest.")
    print(f"The default baseline's share: {min(shares):.2f} at worst, {median(shares):.2f} in the median.")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
