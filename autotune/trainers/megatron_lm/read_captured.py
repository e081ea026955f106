"""Reads the arguments that the probe captured from a Megatron-LM script."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from autotune.knobs.config import KNOBS
from autotune.redaction import is_secret_flag
from autotune.trainers.arguments import Arguments, flag_name, flag_values
from autotune.trainers.captured import Captured
from autotune.trainers.values.flags import from_fields
from autotune.trainers.values.settings import spelling_of
from autotune.trainers.values.source import Source


def read_captured(captured: Captured, vocab_size: int | None) -> Source:
    values = from_fields(captured.values)
    if not _is_our_esm2(captured):  # Another script's flag of that name may mean anything.
        values.pop("packed", None)
    fasta = captured.values.get("data_path") if values.get("packed") else None
    lacking = [name for name in KNOBS if not set(spelling_of(name).own) <= set(captured.flags)]
    return Source(
        values,
        captured.typed,
        captured.script,
        vocab_size=vocab_size or values.get("padded_vocab_size") or captured.vocab_size,
        data_file=fasta[0] if fasta else None,
        own_flags=tuple(_own_flags(captured)),
        rules={
            name: [KNOBS[name].only_default(f"Your Megatron-LM has no flag for {name}.")]
            for name in lacking
            if not KNOBS[name].held
        },
    )


def _is_our_esm2(captured: Captured) -> bool:
    return {"--token-dropout", "--packed"} <= set(captured.own_flags)


def _own_flags(captured: Captured) -> Iterator[str]:
    """Yields the flags that the script added to Megatron's, unless they only name a file or give a secret."""
    # The job has a field for each of these flags of our own pretrain_esm2.py.
    known = {"--token-dropout", *(["--packed"] if _is_our_esm2(captured) else [])}
    own = Arguments(captured.own_flags).by_name.keys() - known
    typed = Arguments(captured.typed)
    for words in typed.flags:
        flag, values = flag_name(words), flag_values(words)
        names_file = any("/" in value or Path(captured.cwd, value[:200]).is_file() for value in values)
        if flag in own and not (names_file or (is_secret_flag(flag) and values)):
            yield shlex.join(Arguments([flag, *typed.by_name[flag]]).redacted())[:80]
