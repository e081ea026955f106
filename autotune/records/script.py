"""Describes the user's own training script, without anything secret."""

from autotune.schema import Record


class Script(Record):
    command: tuple[str, ...]  # the launch command, with its secrets redacted
    cwd: str  # where the command was given
    trainer: str
    path: str
    digest: str  # a hash of the script's source, so that editing it starts another study
    # The parts of the run that the predictor does not know. If there are any, only safe knobs are searched.
    unmodelled: tuple[str, ...] = ()
    seq_length: int | None = None  # the script may take this from its code or a checkpoint, not from a flag

    @property
    def weak_prior_warning(self) -> str | None:
        if not self.unmodelled:
            return None
        return (
            "Predictions may be wrong severalfold, because autotune cannot predict "
            f"{'; '.join(self.unmodelled)}. Trials and the export keep that part of your run unchanged. "
            "To get its memory without a GPU, run `autotune predict --trace`."
        )
