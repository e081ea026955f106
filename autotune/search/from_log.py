"""Lets the log that a study starts from correct it."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.logs.comparison import EXPANDABLE_SEGMENTS
from autotune.records.study import Trial
from autotune.search.request import Request

# After the host ran out of memory, a config must need at most this share of what the run's own did.
HOST_BACK_OFF = 0.75


def corrected(request: Request, earlier: Sequence[Trial]) -> Request:
    """Predictions take on the log's gap. Trials measure for themselves, but may miss a late peak."""
    if (log := request.log) is None:
        return request
    budget, error = request.budget, log.error
    if error and error.place == "host":
        less_gib = HOST_BACK_OFF * log.predicted.host_memory_gib
        budget = budget.but(host_memory_gib=min(budget.host_memory_gib or less_gib, less_gib))
    if request.resources.backend == "predict":
        # CUDA graphs may not work with expandable segments.
        can_expand = log.is_fragmented and log.config.cuda_graph_impl == "none"
        env = {**request.env, **EXPANDABLE_SEGMENTS} if can_expand else request.env
        return replace(request, job=request.job.but(correction=log.correction), budget=budget, env=env)
    peaks = [t.result.peak_memory_gib for t in earlier if t.role == "baseline" and t.result.peak_memory_gib]
    if error and error.place == "gpu" and peaks:
        # Every other short trial probably misses as much as the baseline's did.
        limit = min(budget.memory_gib, error.capacity or budget.memory_gib)
        budget = budget.but(memory_gib=max(limit - max(log.needed_gib - peaks[0], 0), 0))
    return replace(request, budget=budget)
