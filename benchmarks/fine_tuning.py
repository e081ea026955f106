"""Scores the predictor on published fine-tuning runs. None of its constants was fitted to them.

python benchmarks/fine_tuning.py hybrids-and-finetuning.jsonl [MEAN_LENGTH]

Most runs do not publish their documents' lengths, so one document is taken to fill each row. MEAN_LENGTH
stands in for those lengths, to show how much of the error comes from that.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from published import read_runs, run_options

from autotune.errors import InputError
from autotune.predictor.predict import predict_config
from autotune.request import config_to_predict, resolve
from autotune.units import GIB

FLAGS = ("lora_rank", "lora_targets", "packed", "mean_length")


def predict(run):
    """Returns the prediction, and whether it is within the GPU's memory."""
    with tempfile.TemporaryDirectory() as folder:
        request = resolve(run_options(run, Path(folder), **{flag: run["finetune"][flag] for flag in FLAGS}))
    prediction = predict_config(request.job, config_to_predict(request), request.software)
    return prediction, prediction.peak_memory_gib <= request.job.gpu.memory_gib


def main(path, mean_length=None):
    runs = [run for run in read_runs(path) if run.get("kind") == "finetune"]
    errors, fitting, unread = defaultdict(list), 0, 0
    print(f"{'time':>6}{'GiB':>7}{'device':>8}  run")
    for run in runs:
        run["finetune"]["mean_length"] = run["finetune"]["mean_length"] or (mean_length and int(mean_length))
        try:
            prediction, fits = predict(run)
        except InputError as error:
            unread += 1
            print(f"{'not read':>21}  {run['id']}: {str(error).partition('run.txt: ')[2] or error}")
            continue
        fitting += fits
        measured, time, device = run["measured"], "", ""
        if "time" in run["scores"]:
            errors[run["dataset"]].append(prediction.step_time_s / measured["step_time_s"] - 1)
            time = f"{errors[run['dataset']][-1]:+.0%}"
        if "device" in run["scores"]:
            device = f"{prediction.peak_memory_gib * GIB / measured['peak_device_bytes'] - 1:+.0%}"
        verdict = "" if fits else " (said not to fit)"
        print(f"{time:>6}{prediction.peak_memory_gib:>7.1f}{device:>8}  {run['id']}{verdict}")
    print(f"\nOf {len(runs)} runs, {len(runs) - unread} are read and {fitting} are said to fit.")
    for name, own in {**errors, "all": [error for each in errors.values() for error in each]}.items():
        print(f"{name}: the median time error of {len(own)} runs is {median(map(abs, own)):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
