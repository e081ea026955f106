"""`autotune simulate` runs an unchanged launch command on CPU ranks."""

import os
import sys

import click

from autotune.errors import InputError


@click.command(options_metavar="-- YOUR LAUNCH COMMAND", no_args_is_help=True)
@click.pass_obj
def command(launch: tuple[str, ...]) -> None:
    """Runs a Megatron training command to its end without a GPU, and prints each rank's peak memory.

    It is for trying a small job. Nothing is overridden, so the run saves and logs as it would on GPUs.
    All ranks run on this machine, and they listen on loopback only.
    """
    from autotune.trials import STARTUP_FOLDER
    from autotune.trials.loopback import LOOPBACK_VARIABLE
    from autotune.trials.script import SIMULATE_VARIABLE

    path = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    env = {LOOPBACK_VARIABLE: "1"} if sys.platform == "linux" else {}
    try:
        os.execvpe(launch[0], launch, {**env, **os.environ, "PYTHONPATH": path, SIMULATE_VARIABLE: "1"})
    except OSError as error:
        raise InputError(f"{launch[0]}: {error.strerror}.") from None
