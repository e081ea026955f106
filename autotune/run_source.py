"""Reads the user's own run from where the flags point: a launch command, a file of arguments or a log."""

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from autotune.cluster.interpreter import choose_interpreter
from autotune.cluster.slurm import OPTIONS_VARIABLE
from autotune.errors import InputError
from autotune.job.gpus import DEFAULT_GPU, gpu_of_size, load_gpu
from autotune.job.loading import check_gpu_count
from autotune.job.software import Software
from autotune.logs.read import read_logged_run
from autotune.options import Options
from autotune.records.logged import LoggedRun
from autotune.records.resume import Checkpoint
from autotune.trainers.builtin.read_best import read_best, run_of
from autotune.trainers.read import checkpoint_of_run, checkpoint_of_script, read_run_text, read_user_run
from autotune.trainers.read_checkpoint import checkpoint_of
from autotune.trainers.user_run import UserRun
from autotune.units import format_gib

if TYPE_CHECKING:
    from autotune.capture.run import CannotStartError
    from autotune.capture.script import UserScript


class RunSource(NamedTuple):
    run: UserRun | None = None
    checkpoint: Checkpoint | None = None  # the one that the run would resume
    script: "UserScript | None" = None
    logged: LoggedRun | None = None
    why_no_trials: InputError | None = None  # It is set if the run's script cannot start on this machine.


def read_source(options: Options) -> RunSource:
    if options.command:
        return _of_command(options)
    if not options.from_file:
        return RunSource()
    if options.model is not None:
        raise InputError(
            "--from already describes the model. Leave out --model, or pass a config with --baseline."
        )
    path = Path(options.from_file).expanduser()
    if best := read_best(path):
        return RunSource(run_of(best, options.gpus), checkpoint_of(best))
    run = read_user_run(path, options.gpus, options.vocab_size)
    logged = None if run.was_typed or not path.is_file() else read_logged_run(path, run.global_batch_size)
    if logged and options.gpu_type is None:
        run = _on_logged_gpu(run, logged)
    return RunSource(run, None if options.new_run else checkpoint_of_run(run), logged=logged)


def _on_logged_gpu(run: UserRun, logged: LoggedRun) -> UserRun:
    """A log does not name its GPU, but an out-of-memory error gives that GPU's size."""
    if (error := logged.out_of_memory) is None or not error.capacity:
        return run
    if error.on_cpu_ranks:
        return replace(
            run, gpu=load_gpu("cpu").but(memory_gib=error.capacity), software=Software(device="cpu")
        )
    gpu = gpu_of_size(error.capacity)
    if abs(error.capacity - load_gpu(DEFAULT_GPU).memory_gib) < 1:
        return replace(run, gpu=gpu)
    size = format_gib(error.capacity)
    guess = f"The log's GPU has {size}, so it is priced as {gpu.name}. If it is another, pass --gpu-type."
    return replace(run, gpu=gpu, warnings=(*run.warnings, guess))


def _of_command(options: Options) -> RunSource:
    from autotune.capture.run import CannotStartError, capture
    from autotune.capture.script import user_script

    if options.model is not None or options.from_file:
        raise InputError("Your command already describes the model. Leave out --model and --from.")
    if options.gpus is not None:
        check_gpu_count(options.gpus, "--gpus")
    command = shlex.split(options.command) if isinstance(options.command, str) else list(options.command)
    named = choose_interpreter(options.python) if options.python else None
    try:
        captured = capture(
            command,
            python=named and (named.python or sys.executable),
            gpus=options.gpus,
            timeout_s=options.seconds("startup_timeout"),
            run_setup=options.run_setup,
        )
    except CannotStartError as error:
        return _of_launcher(options, error)
    script = user_script(command, captured, options.gpus, options.vocab_size)
    if named:
        script = script._replace(interpreter=script.interpreter._replace(python=named.python))
    script = script._replace(record=script.record.but(seq_length=script.run.seq_length))
    in_container = "container" in os.environ.get(OPTIONS_VARIABLE, "")
    checkpoint = None if options.new_run else checkpoint_of_script(captured, script.run, in_container)
    return RunSource(script.run, checkpoint, script)


def _of_launcher(options: Options, error: "CannotStartError") -> RunSource:
    """Reads the launcher's words as `--from` would. They are enough to predict, and not to run trials."""
    name = Path(next((word for word in error.launch if word.endswith(".py")), "script")).stem
    try:
        run = read_run_text(shlex.join(error.launch), name, options.gpus, options.vocab_size)
    except InputError as reason:
        raise InputError(f"{error}\nThe launcher's flags alone are not enough either: {reason}") from None
    if run.gpus is None and not any("torchrun" in word or "distributed" in word for word in error.launch):
        run = replace(run, gpus=error.gpus, own_gpus=error.gpus)
    note = (
        f"The training script cannot start on this machine ({error.cause}). So these are the flags that Bash "
        "gave its launcher, without any setting that the script's own code makes."
    )
    run = replace(run, warnings=(note, *run.warnings))
    return RunSource(run, None if options.new_run else checkpoint_of_run(run), why_no_trials=error)
