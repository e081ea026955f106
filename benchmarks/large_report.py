"""Times `autotune report` on a made-up study of 2,000 trials, a tenth of them failed with long logs.

python benchmarks/large_report.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from autotune.options import Options
from autotune.predictor.predict import predict_configs
from autotune.records.result import Failure, Result
from autotune.records.study import Trial
from autotune.study.plan import plan_study
from autotune.study.recommendation import conclude

TRIALS = 2000


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        problem = plan_study(Options(model="esm2-15b", gpus=8, backend="predict", out=folder))
        setup, table = problem.setup, problem.candidates.table
        rows = np.random.default_rng(0).choice(np.flatnonzero(problem.candidates.fits), TRIALS, replace=False)
        configs = [table.config(row) for row in rows]
        trials = []
        for number, prediction in enumerate(predict_configs(setup.job, configs, setup.software)):
            place = f"trials/{number:04}"
            (folder / place).mkdir(parents=True)
            (folder / place / "trial.log").write_text("a line of a log <b>\n" * 1000)
            result = prediction.result().but(evidence="measured", backend="cuda", losses=(3.0,) * 10)
            if number % 10 == 0:
                failure = Failure(cause="crash", message="RuntimeError: made up " * 10, rank=0)
                result = Result(evidence="measured", backend="cuda", failure=failure)
            parts = {"config": configs[number], "result": result, "predicted": prediction.result()}
            trials.append(Trial(number=number, role="search", folder=place, **parts))
        study = conclude(problem, trials, "it was made up", final=True)
        (folder / "study.json").write_text(study.but(setup=setup.but(backend="cuda")).model_dump_json())

        subprocess.run(
            [sys.executable, "-P", "-m", "autotune", "report", scratch], check=True, capture_output=True
        )
        times, size = os.times(), (folder / "report.html").stat().st_size
    seconds = times.children_user + times.children_system
    print(f"{TRIALS:,} trials: {seconds:.1f} s of processor time with start-up, {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
