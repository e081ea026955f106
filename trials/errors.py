"""The errors that a rank raises itself. The driver recognises their cause by the class's name."""

import dis
import sys
import traceback
from pathlib import Path
from types import CodeType, FrameType, TracebackType

SCRIPT_ENDED = "The script ended before the trial's steps were done."
# These say that something is missing or broken here, whoever raises them.
_OF_THIS_MACHINE = (ImportError, OSError, MemoryError, NotImplementedError)
_OUR_FOLDER = f"{Path(__file__).parent}/"
_READ_MADE_UP_VALUES: set[CodeType] = set()


class SetupError(Exception):
    """The software or the input is wrong, whatever the config."""


class ConfigMismatchError(Exception):
    """Megatron runs something other than what was asked for, so a measurement would be mislabelled."""


def is_deliberate(error: BaseException) -> bool:
    """Says whether Megatron, Transformer Engine or the user's code raised the error as a check of its own.

    That takes a `raise` or an `assert` in their Python. An error inside PyTorch or a stand-in does not count,
    and nor does one from a function that has read a meta tensor's value.
    """
    if isinstance(error, ConfigMismatchError):
        return True
    if isinstance(error, SystemExit):  # A script's own check may end in `sys.exit("why")`.
        return isinstance(error.code, str) and error.code != SCRIPT_ENDED
    if isinstance(error, _OF_THIS_MACHINE) or not (last := _last_frame(error)):
        return False
    frame = last.tb_frame
    if not _is_training_code(frame) or frame.f_code in _READ_MADE_UP_VALUES:
        return False
    return dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def note_made_up_value() -> None:
    """The stand-ins call this when they answer a read of a meta tensor, which has no value."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    if reader := next(filter(_is_training_code, frames), None):
        _READ_MADE_UP_VALUES.add(reader.f_code)


def _is_training_code(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_library = package in ("torch", "triton", "numpy") or package in sys.stdlib_module_names
    return not (is_library or frame.f_code.co_filename.startswith(_OUR_FOLDER))


def place_of(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""


def _last_frame(error: BaseException) -> TracebackType | None:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last
