"""`autotune simulate` runs an unchanged launch command on CPU ranks."""

import os
import sys

import click

from autotune.errors import InputError
from autotune.units import parse_size


@click.command(options_metavar="[OPTIONS] -- YOUR LAUNCH COMMAND", no_args_is_help=True)
@click.option("--memory-limit", metavar="SIZE", help="Fail as a GPU of this size would, like 500MiB.")
@click.pass_obj
def command(launch: tuple[str, ...], memory_limit: str | None) -> None:
    """Runs a Megatron training command to its end without a GPU, and prints each rank's peak memory.

    It is for trying a small job. Nothing is overridden, so the run saves and logs as it would on GPUs.
    All ranks run on this machine, and they listen on loopback only.
    """
    from autotune.trials import STARTUP_FOLDER
    from autotune.trials.loopback import LOOPBACK_VARIABLE
    from autotune.trials.script import MEMORY_LIMIT_VARIABLE, SIMULATE_VARIABLE

    path = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    env = {LOOPBACK_VARIABLE: "1"} if sys.platform == "linux" else {}
    if not launch:
        raise InputError("Give your launch command after `--`.")
    if memory_limit:
        env[MEMORY_LIMIT_VARIABLE] = str(int(parse_size(memory_limit)))
    try:
        os.execvpe(launch[0], launch, {**env, **os.environ, "PYTHONPATH": path, SIMULATE_VARIABLE: "1"})
    except OSError as error:
        raise InputError(f"{launch[0]}: {error.strerror}.") from None
