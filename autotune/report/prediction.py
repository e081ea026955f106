"""Builds one config's prediction as `autotune predict --json` prints it and `autotune.predict` returns it."""

from typing import Any

from autotune.knobs.config import Config
from autotune.predictor.assumptions import gpu_caveats, routing_imbalance
from autotune.predictor.error_bands import COVERAGE, likely_ranges
from autotune.predictor.predict import predict_config
from autotune.search.request import Request


def prediction_document(request: Request, config: Config) -> dict[str, Any]:
    job, budget = request.job, request.budget
    prediction = predict_config(job, config, request.software)
    ranges = likely_ranges(job, prediction.step_time_s, prediction.peak_memory_gib)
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
        "fits": budget.admits(prediction.result()),
        "memory_budget_gib": budget.memory_gib,
        "headroom_gib": budget.memory_gib - prediction.peak_memory_gib,
        "host_memory_budget_gib": budget.host_memory_gib,
    } | vars(prediction)
