"""Reads the user's run, and the checkpoint that it would load, from a file or from a captured command."""

import shlex
from dataclasses import replace
from pathlib import Path

from autotune.errors import OWN_SCRIPT, InputError
from autotune.files import MAX_FILE_BYTES, read_lines, read_text
from autotune.records.resume import Checkpoint
from autotune.records.script import OWN_FLAGS, OWN_LAYERS, UNPRICED_SETTING
from autotune.redaction import REDACTED
from autotune.trainers.captured import Captured
from autotune.trainers.read_checkpoint import View, find_checkpoint
from autotune.trainers.registry import DEFAULT, TARGETS
from autotune.trainers.user_run import UserRun, interpret
from autotune.trainers.values import others
from autotune.trainers.values.flags import key_of, parse
from autotune.trainers.values.source import Source


def read_user_run(path: str | Path, gpus: int | None = None, vocab_size: int | None = None) -> UserRun:
    """Reads the file as Megatron would, and never runs it. `gpus` and `vocab_size` replace the file's."""
    path = Path(path).expanduser()
    is_large = path.is_file() and path.stat().st_size > MAX_FILE_BYTES
    headings = [adapter.listing_heading for adapter in TARGETS.values() if adapter.listing_heading]
    text = DEFAULT.excerpt(read_lines(path), headings) if is_large else read_text(path, allow_nul=True)
    try:
        return read_run_text(text, path.stem, gpus, vocab_size, is_large)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_run_text(
    text: str, name: str, gpus: int | None, vocab_size: int | None, is_excerpt: bool = False
) -> UserRun:
    trainer, source = _find_run(text, is_excerpt)
    found = [*source.unmodelled, *others.describe(others.unmodelled(source.values, source.script))]
    if found:
        raise InputError(f"This run uses what autotune does not model: {'; '.join(found)}. {OWN_SCRIPT}")
    return interpret(source._replace(vocab_size=vocab_size or source.vocab_size), trainer, name, gpus)


def _find_run(text: str, is_large: bool) -> tuple[str, Source]:
    for name, adapter in TARGETS.items():
        if source := adapter.read_listing(text):
            return name, source
    if "\0" in text:
        raise InputError("It is not a text file, or is a damaged log without its argument dump.")
    if is_large or len(text) > MAX_FILE_BYTES // 4:
        raise InputError("It has no argument dump, which only rank 0 prints, and is too long for a command.")
    return DEFAULT.name, DEFAULT.read_command(text)


def read_captured(captured: Captured, gpus: int | None, vocab_size: int | None) -> tuple[UserRun, list[str]]:
    """Returns the nearest run that the predictor knows, and the features that this leaves out.

    Those features are not refused, since trials run the user's own script.
    """
    _refuse_without_training(captured)
    source = TARGETS[captured.trainer].read_captured(captured, vocab_size)
    found = others.unmodelled(source.values, source.script)
    for flag, words in others.in_use(source.values, others.UNPRICED).items():
        found.append((UNPRICED_SETTING, shlex.join([flag, *words])))
    causes = [cause.split()[0] for _, cause in found]
    values = {key: value for key, value in source.values.items() if key not in map(key_of, causes)}
    nearest = source._replace(
        values=values | {"bf16": values.get("bf16") or not values.get("fp16")},
        script="pretrain_gpt.py" if Path(source.script).name in causes else source.script,
        gpus=captured.gpus,
        gpus_per_node=captured.gpus_per_node,
    )
    run = interpret(nearest, captured.trainer, Path(captured.script).stem, gpus)
    if source.data_file:
        run = replace(run, data_file=Path(captured.cwd, source.data_file))
    # Folder names depend on this order.
    unmodelled = [*source.unmodelled, *others.describe(found)]
    if source.own_flags:
        unmodelled.append(f"{OWN_FLAGS} ({', '.join(source.own_flags)})")
    if captured.own_layers:
        unmodelled.append(f"{OWN_LAYERS} ({', '.join(sorted(captured.own_layers))})")
    if captured.tokenizer_error and not vocab_size:
        warning = f"Your tokenizer did not load here ({captured.tokenizer_error[:200]})."
        run = replace(run, warnings=(warning, *run.warnings))
    return run, unmodelled


def _refuse_without_training(captured: Captured) -> None:
    """The setting is at the top or in one of the sections, depending on the trainer and its release."""
    sections = [captured.values, *(value for value in captured.values.values() if isinstance(value, dict))]
    if any(section.get("skip_train") for section in sections):
        name = "--skip-train" if captured.flags else "skip_train"
        raise InputError(
            f"Your command sets {name}, so it takes no training step and there is nothing to tune. "
            "Give the command that trains."
        )


def checkpoint_of_run(run: UserRun) -> Checkpoint | None:
    """Only a run that has started writes a log or a config, so such a run may have saved already."""
    view = View(has_run=not run.was_typed)
    found = find_checkpoint(parse(run.arguments), run.own_config, run.own_gpus, view)
    return found and found.but(trainer=run.trainer)


def checkpoint_of_script(captured: Captured, run: UserRun, in_container: bool) -> Checkpoint | None:
    """Uses the settings as the script parsed them, which include those that its own code sets."""
    values = TARGETS[captured.trainer].read_captured(captured, run.model.vocab_size).values
    skipped = tuple(step.command for step in captured.skipped)
    view = View(cwd=Path(captured.cwd), blind=in_container or bool(captured.srun_options), skipped=skipped)
    if (found := find_checkpoint(values, run.own_config, captured.gpus, view)) is None:
        return None
    folder = captured.redactor()(found.folder, REDACTED)
    return found.but(trainer=run.trainer, folder=folder, precision=run.precision)
