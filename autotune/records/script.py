"""The user's own training script, as far as it may be stored."""

from typing import Literal

from autotune.schema import Record


class Script(Record):
    command: tuple[str, ...]  # that launches it, less any secret
    cwd: str  # where the command was given
    trainer: Literal["megatron-lm", "bridge"]
    path: str
    digest: str  # of the script's own source, so that a change to it starts another study
    # What the predictor does not know. With any, the prior is weak and only the safe knobs are searched.
    unmodelled: tuple[str, ...] = ()
    seq_length: int | None = None  # its own, which it may take from its code or a checkpoint and not a flag

    @property
    def weak_prior_warning(self) -> str | None:
        if not self.unmodelled:
            return None
        return (
            f"The prior is weak: the predictor does not know {'; '.join(self.unmodelled)}. That is held as "
            "it is, and predictions leave it out. `autotune predict --trace` gives its memory."
        )
