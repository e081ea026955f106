"""Errors that reach the user as a message and an exit status, never as a traceback."""

import difflib
from collections.abc import Iterable

OWN_SCRIPT = "To tune it by measurement alone, pass your own launch command: `autotune [FLAGS] -- COMMAND`."


class AutotuneError(Exception):
    """The work cannot go on: a broken environment, a full disk, no trial that ran."""

    exit_status = 1


class InputError(AutotuneError, ValueError):
    """A flag, a file or a value is wrong."""

    exit_status = 2


class NothingFitsError(AutotuneError):
    """No config meets the memory budgets."""

    exit_status = 3


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> InputError:
    """Returns the error for a misspelt name, with the nearest valid one."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.6)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
