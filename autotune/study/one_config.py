"""Answers `autotune predict` with a trace, where one is asked for or the formulas cannot be trusted."""

from typing import Any

from autotune.errors import AutotuneError
from autotune.knobs.config import Config
from autotune.report.prediction import died_under, headroom_gib, prediction_document
from autotune.search.request import Request
from autotune.study.traced import TracedExecutor, TracedResult
from autotune.study.trial_spec import TrialSpec

# The keys of the JSON document that do not come from the formulas.
_ALWAYS_KNOWN = ("format", "job", "config", "unvalidated", "memory_budget_gib", "host_memory_budget_gib")


def trace_config(request: Request, config: Config) -> TracedResult:
    try:
        return TracedExecutor(request).evaluate(0, TrialSpec(config, "search"))
    except AutotuneError as error:
        if request.cannot_predict:
            raise AutotuneError(f"This run can be neither predicted nor traced. {error}") from None
        raise


def traced_document(request: Request, config: Config, trace: TracedResult) -> dict[str, Any]:
    """Returns `predict --json` with the trace's memory. Figures that cannot be predicted are null."""
    document = prediction_document(request, config)
    if request.cannot_predict:
        document = {key: value if key in _ALWAYS_KNOWN else None for key, value in document.items()}
    headroom = headroom_gib(request, trace.memory)
    return document | {
        "evidence": trace.evidence,
        "peak_allocated_gib": trace.peak_allocated_gib,
        "peak_memory_gib": trace.memory,
        "traced_stage_allocated_gib": trace.traced_stages,
        "traced_offloaded_gib": trace.offloaded_gib,
        "predicted_peak_allocated_gib": document["peak_allocated_gib"],
        "headroom_gib": headroom,
        "fits": headroom >= 0 and not died_under(request, config),
    }
