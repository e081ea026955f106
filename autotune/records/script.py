"""The user's own training script, as far as it may be stored."""

from autotune.schema import Record


class Script(Record):
    command: tuple[str, ...]  # that launches it, less any secret
    cwd: str  # where the command was given
    trainer: str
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
            "Predictions may be wrong severalfold, because autotune cannot predict "
            f"{'; '.join(self.unmodelled)}. Trials and the export keep that part of your run unchanged. "
            "To get its memory without a GPU, run `autotune predict --trace`."
        )
