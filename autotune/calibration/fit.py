"""Fits a GPU type to the runs that were timed on a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.calibration.runs import TimedRun
from autotune.error_model import RateFit, Timing
from autotune.job.gpus import Gpu
from autotune.knobs.arrays import Floats
from autotune.predictor.predict import predict_config
from autotune.predictor.rates import MATRIX_PRODUCTS, RATES, slowed

# The runs did not exercise a rate if they reduced its uncertainty by less than this fraction.
LEAST_LEARNED = 0.1


@dataclass(frozen=True, kw_only=True)
class Calibration:
    gpu: Gpu
    rates: RateFit
    # Each run's predicted step time over its measured one, minus 1.
    before: Floats
    after: Floats
    left_out: Floats | None  # from a fit without that run


def calibrate(runs: Sequence[TimedRun], gpu: Gpu) -> Calibration:
    """Every run's job must already have `gpu` as its GPU type."""
    rates = RateFit([Timing(run.job, run.config, run.software, run.step_time_s) for run in runs])
    fitted = slowed(gpu, rates.factors).but(extra_memory_gib=gpu.extra_memory_gib + _more_memory_gib(runs))
    # Once the runs have tested the matrix products, the efficiencies are this GPU's own.
    tested = rates.learned[RATES.index(MATRIX_PRODUCTS)] >= LEAST_LEARNED
    return Calibration(
        gpu=fitted.but(borrowed_from=None) if tested else fitted,
        rates=rates,
        before=np.expm1(rates.errors_before),
        after=np.expm1(rates.errors),
        left_out=np.expm1(rates.errors_left_out()) if len(runs) > 1 else None,
    )


def _more_memory_gib(runs: Sequence[TimedRun]) -> float:
    """Returns how much more memory than predicted a GPU holds outside PyTorch's tensors."""
    excess = []
    for run in runs:
        if run.besides_gib is not None and run.software.device == "cuda":
            predicted = predict_config(run.job, run.config, run.software)
            excess.append(run.besides_gib - (predicted.peak_memory_gib - predicted.peak_allocated_gib))
    # Predicting too little kills a run, so the result is never negative. The GPU type counts as one run.
    return max(float(np.median(excess)), 0) * len(excess) / (len(excess) + 1) if excess else 0.0
