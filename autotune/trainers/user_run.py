"""The user's own run, as a job and a baseline."""

from collections.abc import Sequence

from autotune.knobs.knob import Knob
from autotune.trainers.arguments import Arguments
from autotune.trainers.megatron_lm import knob_flags
from autotune.trainers.megatron_lm.read_run import UserRun

__all__ = ["UserRun", "explicit_default", "uses_unbatched_muon"]


def explicit_default(user_arguments: Sequence[str], knob: Knob) -> str | None:
    """Returns the flag with which the user spells out the knob's default, if they do."""
    words = knob_flags.flag_of(knob).words(knob.default)
    return " ".join(words) if words and words[0] in user_arguments else None


def uses_unbatched_muon(user_arguments: Sequence[str]) -> bool:
    return knob_flags.has_unbatched_muon(Arguments(user_arguments))
