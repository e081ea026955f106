"""The command line. Only the chosen command's module is imported, so that each command starts fast."""

import errno
import os
import sys
from importlib import import_module

import click

from autotune.errors import AutotuneError, InputError
from autotune.redaction import REDACTED, Redactor

# Each name is a module of this package, whose `command` is a click command.
COMMANDS = (
    "predict",
    "plan",
    "calibrate",
    "export",
    "train",
    "report",
    "dashboard",
    "doctor",
    "selftest",
    "simulate",
    "rerun",
)
_TAKE_A_COMMAND = ("tune", "predict", "plan", "simulate")


def main(arguments: list[str] | None = None) -> None:
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:  # Click catches it too, but not while a command is being imported.
        sys.exit("Aborted!")
    except UnicodeEncodeError as error:
        name = error.object[max(error.start - 40, 0) : error.end + 20]
        click.echo(f"Error: A name is not valid UTF-8, at {name!r}. Rename it.", err=True)
        sys.exit(InputError.exit_status)


def _run(arguments: list[str]) -> None:
    named = bool(arguments) and arguments[0].lower() in COMMANDS
    name = arguments[0].lower() if named else "tune"
    command: click.Command = import_module(f"autotune.cli.{name}").command
    own, launch = arguments[1:] if named else arguments, None
    if "--" in own and name in _TAKE_A_COMMAND:  # Only what follows `--` is run, never a stray word.
        own, launch = own[: own.index("--")], tuple(own[own.index("--") + 1 :])
    if launch:
        command.no_args_is_help = False
    try:
        if launch == ():
            raise InputError("Put your launch command after `--`, like `autotune -- bash train.sh`.")
        command.main(
            own,
            obj=launch or (),
            prog_name=f"autotune {name}" if named else "autotune",
            help_option_names=["-h", "--help"],
            max_content_width=110,
        )
    except AutotuneError as error:
        click.echo(f"Error: {Redactor(os.environ, arguments)(str(error), REDACTED)}", err=True)
        sys.exit(error.exit_status)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        if not place and error.errno in (errno.ENOSPC, errno.EDQUOT):  # A failed write names no file.
            place = f"Cannot write the output, or a temporary file in {os.environ.get('TMPDIR', '/tmp')}: "
        click.echo(f"Error: {place}{error.strerror or error}", err=True)
        sys.exit(1)
