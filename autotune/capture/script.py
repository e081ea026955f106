"""Turns a captured launch command into the run that it describes, its stored record, and its program."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from autotune.cluster.interpreter import unless_ours
from autotune.cluster.packages import Interpreter
from autotune.launch.program import Program
from autotune.records.script import Script
from autotune.redaction import REDACTED
from autotune.trainers.captured import Captured
from autotune.trainers.read import read_captured
from autotune.trainers.user_run import UserRun


class UserScript(NamedTuple):
    run: UserRun
    record: Script
    program: Program  # It still holds the user's secrets, so it is never stored.
    interpreter: Interpreter
    lacks: tuple[str, ...]  # what trials would need from the steps that capture skipped


def user_script(
    command: Sequence[str], captured: Captured, gpus: int | None, vocab_size: int | None
) -> UserScript:
    run, unmodelled = read_captured(captured, gpus, vocab_size)
    program = script_program(captured)
    redact = captured.redactor(command)

    def stored(words: Sequence[str]) -> tuple[str, ...]:
        return tuple(redact(word, REDACTED) for word in words)

    record = Script(
        command=stored(command),
        cwd=str(Path.cwd()),
        trainer=captured.trainer,
        path=captured.script,
        digest=_source_digest(captured),
        unmodelled=stored(unmodelled),
        cannot_predict=bool(unmodelled),
    )
    notes = (*captured.notes, *captured.lacks, *_container_notes(captured))
    run = replace(run, arguments=stored(run.arguments), warnings=stored((*run.warnings, *notes)))
    # The script may have put its Megatron on the path itself.
    path = [captured.megatron_folder] if "-packages" not in captured.megatron_folder else []
    path += [captured.env.get("PYTHONPATH", os.environ.get("PYTHONPATH")) or ""]
    interpreter = Interpreter(unless_ours(captured.python), os.pathsep.join(filter(None, path)))
    return UserScript(run, record, program, interpreter, stored(captured.lacks))


def script_program(captured: Captured) -> Program:
    megatron = Path(captured.megatron_folder, "megatron")
    return Program(
        arguments=captured.arguments,
        cwd=captured.cwd,
        env=captured.env,
        keep_secrets=True,
        build_folders=[str(megatron / "core/datasets"), str(megatron / "legacy/fused_kernels")],
    )


def _source_digest(captured: Captured) -> str:
    source = hashlib.sha256()
    for file in sorted({captured.script, *captured.own_layers.values()}):
        with suppress(OSError):
            source.update(Path(captured.cwd, file).read_bytes())
    return source.hexdigest()[:8]


def _container_notes(captured: Captured) -> list[str]:
    if not captured.srun_options:
        return []
    options = " ".join(dict.fromkeys(captured.srun_options))
    return [
        f"Your script's srun has {options}, and it was captured outside that container. Trials use a "
        "container only if AUTOTUNE_SRUN_OPTIONS or --slurm-option names it."
    ]
