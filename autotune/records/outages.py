"""Tells a broken set-up from configs that crash, so that an outage counts against no config."""

import re
from collections.abc import Sequence

from autotune.records.study import Trial

# This many trials in a row with the same unexplained error suggest a broken set-up.
MAX_SAME_FAILURE = 3


def is_outage(latest: Sequence[Trial], earlier: Sequence[Trial]) -> bool:
    """Says whether the `latest` trials all failed with one error that their configs cannot explain.

    That is so if no trial has ever worked, or if one of their configs worked earlier.
    """
    latest = latest[-MAX_SAME_FAILURE:]
    if (
        len(latest) < MAX_SAME_FAILURE
        or not all(map(_unexplained, latest))
        or len(set(map(_gist, latest))) > 1
    ):
        return False
    working = {trial.config for trial in earlier if trial.result.ok}
    return not working or any(trial.config in working for trial in latest)


def blame_environment(trial: Trial) -> Trial:
    assert trial.result.failure
    return trial.but(result=trial.result.but(failure=trial.result.failure.but(cause="environment")))


def reclassify(trials: Sequence[Trial]) -> list[Trial]:
    """Blames the environment for failures that match a later outage, so that those trials are redone."""
    last = {_gist(trial): trial.number for trial in trials if not trial.conclusive}
    return [
        blame_environment(trial)
        if _unexplained(trial) and trial.number < last.get(_gist(trial), -1)
        else trial
        for trial in trials
    ]


def _unexplained(trial: Trial) -> bool:
    return trial.result.failure is not None and trial.result.failure.cause in ("crash", "timeout")


def _gist(trial: Trial) -> str:
    """Returns the error without its numbers, since process ids and deadlines differ between trials."""
    return re.sub(r"\d+", "#", trial.result.failure.message) if trial.result.failure else ""
