"""Builds one config's prediction as `autotune predict --json` prints it and `autotune.predict` returns it."""

from typing import Any

from autotune.knobs.config import Config
from autotune.predictor.assumptions import gpu_caveats, routing_imbalance
from autotune.predictor.error_bands import COVERAGE, likely_ranges
from autotune.predictor.predict import predict_config
from autotune.search.request import Request


def died_under(request: Request, config: Config) -> bool:
    return bool(request.log and request.log.error and request.log.config == config)


def headroom_gib(request: Request, peak_gib: float) -> float:
    """Returns the room under the budget, less any memory that a log shows the prediction to miss."""
    return (
        request.budget.memory_gib - peak_gib - (request.log.correction.extra_memory_gib if request.log else 0)
    )


def prediction_document(request: Request, config: Config) -> dict[str, Any]:
    job, budget = request.job, request.budget
    prediction = predict_config(job, config, request.software)
    ranges = likely_ranges(job, prediction.step_time_s, prediction.peak_memory_gib)
    headroom = headroom_gib(request, prediction.peak_memory_gib)
    return {
        "format": 1,
        "evidence": "predicted",
        "job": job.model_dump(mode="json", exclude={"gpu"}),
        "config": config.to_dict(),
        "parameters": job.model.parameters,
        "active_parameters": job.model.active_parameters,
        "mtp_parameters": job.model.mtp_parameters,
        "trainable_parameters": job.trainable_parameters,
        "real_tokens_per_s_per_gpu": prediction.tokens_per_s_per_gpu * job.real_share,
        "mfu": job.mfu(prediction.tokens_per_s_per_gpu),
        "routing_imbalance": routing_imbalance(job, config),
        "error_band": {"coverage": COVERAGE, **ranges} if ranges else None,
        "gpu_caveats": list(gpu_caveats(job.gpu)),
        "unvalidated": config.unvalidated,
        "fits": budget.admits(prediction.result()) and headroom >= 0 and not died_under(request, config),
        "memory_budget_gib": budget.memory_gib,
        "headroom_gib": headroom,
        "log": request.log and request.log.logged.model_dump(mode="json"),
        "host_memory_budget_gib": budget.host_memory_gib,
    } | vars(prediction)
