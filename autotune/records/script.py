"""Describes the user's own training script, without anything secret."""

from autotune.schema import Record

# Entries of `Script.unmodelled` begin with these. Folder names are made from them, so they must not change.
OWN_FLAGS, OWN_LAYERS, UNPRICED_SETTING = "your own flags", "your own layers", "this setting"


class Script(Record):
    command: tuple[str, ...]  # the launch command, with its secrets redacted
    cwd: str  # where the command was given
    trainer: str
    path: str
    digest: str  # a hash of the script's source, so that editing it starts another study
    # The parts of the run that the predictor does not know. If there are any, only safe knobs are searched.
    unmodelled: tuple[str, ...] = ()
    seq_length: int | None = None  # the script may take this from its code or a checkpoint, not from a flag
    # Whether the formulas' figures are withheld. They are if anything is unmodelled, until a trace agrees.
    cannot_predict: bool = False

    @property
    def has_own_code(self) -> bool:
        """Says whether the model may have layers that are not Megatron's."""
        return any(part.startswith((OWN_FLAGS, OWN_LAYERS)) for part in self.unmodelled)

    @property
    def only_settings_are_unknown(self) -> bool:
        """Says whether the unmodelled parts are only flags, which may well cost nothing."""
        return all(part.startswith((OWN_FLAGS, UNPRICED_SETTING)) for part in self.unmodelled)

    @property
    def unmodelled_warning(self) -> str | None:
        if not self.unmodelled:
            return None
        parts = "; ".join(self.unmodelled)
        kept = "Trials and the export keep that part of your run unchanged."
        if self.cannot_predict:
            return f"autotune cannot predict {parts}, so it relies on traces and trials alone. {kept}"
        return f"Predictions leave out {parts}. {kept}"
