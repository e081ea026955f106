"""Checks, in the user's own script, that a checkpoint saved under their config resumes under the winner.

One trial saves under the user's config and trains on. Another loads that checkpoint under the winner. If
their steps disagree, a third loads it under the user's config, to tell whether the winner is at fault.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from autotune.knobs.config import Config
from autotune.records.result import Failure, Result, divergence
from autotune.records.study import Check, Setup, Trial
from autotune.study.checkpoint import why_no_checkpoint
from autotune.study.trial_spec import RESUMED_STEPS, TrialSpec

RESUME = "resume of a baseline checkpoint"
# Both runs start from the same state, so they differ only by three steps' rounding. See docs/resuming.md.
LOSS_TOLERANCE = 0.002
GRAD_NORM_TOLERANCE = 0.10
AFTER_LOAD = slice(-RESUMED_STEPS, None)


def is_needed(setup: Setup, subject: Config) -> bool:
    return bool(setup.resume and setup.resume.checkpoint) and subject != setup.saved_under


def why_not_tried(setup: Setup, subject: Config) -> str | None:
    assert setup.resume and setup.resume.checkpoint
    if setup.evidence != "measured":
        return "It needs trials at the job's full size."
    if setup.script is None:
        return "The built-in trainer does not save and load as your trainer does. Use `autotune -- COMMAND`."
    if setup.saved_under is None:
        return "The config that saved your checkpoint cannot run here."
    if setup.resume.checkpoint.but(config=setup.saved_under, gpus=None).broken_by(setup.job, subject):
        return "Your flags ask for a change that the checkpoint cannot follow."
    return why_no_checkpoint(setup, subject) or why_no_checkpoint(setup, setup.saved_under)


def planned(setup: Setup, subject: Config) -> list[TrialSpec]:
    """Returns the trials of a check that passes. `next_trial` fills in the number of the trial to load."""
    if not is_needed(setup, subject) or why_not_tried(setup, subject):
        return []
    assert setup.saved_under and setup.resume and setup.resume.checkpoint
    format = setup.resume.checkpoint.format
    save = TrialSpec(setup.saved_under, "check", subject=subject, fresh=True, saves=format)
    load = replace(save, config=subject, saves=None, loads=0)
    # Without the optimizer's state, even the user's own config diverges from the run that saved.
    control = [replace(load, config=setup.saved_under)] if format.endswith("weights") else []
    return [save, load, *control]


def next_trial(setup: Setup, trials: Sequence[Trial], subject: Config, first: int) -> TrialSpec | None:
    """Returns the check's next trial. A checkpoint from before trial `first` is gone, and is redone."""
    specs = planned(setup, subject)
    if not specs or _skipped_save(trials, subject) or _verdict(setup, trials, subject):
        return None
    saved, own, _ = _trials(setup, trials, subject)
    if saved is None or saved.number < first or any(_is_other(trial, saved) for trial in trials):
        return specs[0]
    return replace(specs[1], config=saved.config if own else subject, loads=saved.number)


def _is_other(trial: Trial, saved: Trial) -> bool:
    """Says whether the trial ran after the save without loading it, which deletes the checkpoint."""
    return trial.number > saved.number and trial.loads != saved.number


def result(setup: Setup, trials: Sequence[Trial], subject: Config) -> Check | None:
    if not is_needed(setup, subject):
        return None
    why_not = why_not_tried(setup, subject)
    verdict = _verdict(setup, trials, subject) if setup.saved_under else None
    status, detail = verdict or ("not tried", why_not or _skipped_save(trials, subject) or "It did not run.")
    return Check(config=subject, name=RESUME, status=status, detail=detail)


def _skipped_save(trials: Sequence[Trial], subject: Config) -> str | None:
    """Returns why the ranks skipped the subject's test save, such as a lack of disk space."""
    rehearsed = [
        t.result.rehearsals for t in trials if t.config == t.subject == subject and t.result.rehearsals
    ]
    return next((each.skipped for last in rehearsed[-1:] for each in last if each.skipped), None)


def _trials(
    setup: Setup, trials: Sequence[Trial], subject: Config
) -> tuple[Trial | None, Trial | None, Trial | None]:
    """Returns the latest trial that saved, and those that loaded it as the subject and as the user."""
    assert setup.resume and setup.resume.checkpoint
    own = [trial for trial in trials if trial.subject == subject and trial.conclusive]
    saves = [t for t in own if t.saves == setup.resume.checkpoint.format and t.config == setup.saved_under]
    if not saves:
        return None, None, None
    saved = max(saves, key=lambda trial: trial.number)
    loads = {trial.config: trial for trial in own if trial.loads == saved.number}
    return saved, loads.get(subject), loads.get(saved.config)


def _verdict(
    setup: Setup, trials: Sequence[Trial], subject: Config
) -> tuple[Literal["passed", "failed", "not tried"], str] | None:
    """Returns the check's status and detail, or None while it still needs a trial."""
    saved, own, control = _trials(setup, trials, subject)
    if saved and saved.result.failure:
        return "not tried", f"Your own config did not save one. {_error(saved.result.failure)}"
    if saved is None or own is None:
        return None
    weights_only = bool(saved.saves and saved.saves.endswith("weights"))
    expected = [*([] if weights_only else [saved]), *([control] if control else [])]
    for other in expected:
        if _agree(own.result, other.result):
            return "passed", _compared(own.result, other)
    if control is None:
        return None
    if control.result.failure:
        return "not tried", f"Your own config did not load it either. {_error(control.result.failure)}"
    if own.result.failure:
        message = (
            f"Your own config resumes its checkpoint, but this one does not. {_error(own.result.failure)}"
        )
        return "failed", message
    if weights_only or _agree(control.result, saved.result):
        return "failed", _compared(own.result, control)
    return "not tried", "Your own config does not repeat its losses after a load, so none can be compared."


def _error(failure: Failure) -> str:
    """Shortens PyTorch's checkpoint errors, whose tracebacks are better read in the log."""
    message = failure.message.partition(" Traceback (")[0]
    return f"{message} (see {failure.log})" if failure.log else message


def _agree(resumed: Result, expected: Result) -> bool:
    if resumed.failure or expected.failure:
        return False
    loss, norm = divergence(resumed, expected, AFTER_LOAD)
    return loss <= LOSS_TOLERANCE and norm <= GRAD_NORM_TOLERANCE


def _compared(resumed: Result, expected: Trial) -> str:
    loss, norm = divergence(resumed, expected.result, AFTER_LOAD)
    return (
        f"It loaded a checkpoint that `{expected.config}` saved. Over the next {RESUMED_STEPS} steps, the "
        f"two differ by up to {loss:.2%} in loss and {norm:.1%} in gradient norm."
    )
