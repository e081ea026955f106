"""Decides whether the formulas may be used for a script that has parts which they do not model."""

from dataclasses import replace

from autotune.errors import AutotuneError, InputError
from autotune.search.request import Request
from autotune.space.candidates import MEMORY_DOUBT
from autotune.study.traced import TracedExecutor
from autotune.study.trial_spec import TrialSpec


def check_formulas(request: Request) -> Request:
    """Returns the request, which is marked as predictable if a trace bears the formulas out.

    Most forks add flags that do not touch the model, and a trace tells those from the ones that do. Unknown
    layers are never trusted, since the same memory would not imply the same time.
    """
    script, baseline = request.script, request.baseline
    if not (script and baseline and script.cannot_predict and script.only_settings_are_unknown):
        return request
    try:
        trace = TracedExecutor(request).evaluate(0, TrialSpec(baseline, "baseline"))
    except AutotuneError:
        return request
    return replace(request, script=script.but(cannot_predict=trace.formulas_error > MEMORY_DOUBT))


def require_formulas(request: Request, what: str) -> Request:
    """Does as `check_formulas`, but refuses the request if the formulas cannot be trusted."""
    request = check_formulas(request)
    if request.script and request.script.cannot_predict:
        raise InputError(
            f"{what} rests on autotune's formulas, which cannot predict "
            f"{'; '.join(request.script.unmodelled)}. `--backend predict` traces the memory for one number "
            "of GPUs, and a study on all the job's GPUs measures its speed."
        )
    return request
