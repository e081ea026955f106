"""A Megatron-LM command line, looked up as argparse would: the last of a repeated flag wins."""

import math
import re
from collections.abc import Iterable

from autotune.errors import InputError
from autotune.redaction import REDACTED, is_secret_flag, redact_argument
from autotune.trainers.draft import Words


def is_flag(word: str) -> bool:
    return bool(re.match(r"--[A-Za-z][\w.-]*(=|$)", word))


def flag_name(words: Words) -> str:
    """`--Micro_Batch_Size=4` is `--micro-batch-size`."""
    return words[0].partition("=")[0].lower().replace("_", "-")


def flag_values(words: Words) -> Words:
    _, equals, value = words[0].partition("=")
    return (value, *words[1:]) if equals else words[1:]


class Arguments:
    def __init__(self, words: Iterable[str]) -> None:
        groups: list[list[str]] = []
        for word in words:
            if is_flag(word) or not groups:
                groups.append([])
            groups[-1].append(word)
        self.flags: list[Words] = [tuple(group) for group in groups]  # as typed, in order
        self._last = {flag_name(flag): flag_values(flag) for flag in self.flags}
        self.looked_up: set[str] = set()  # so that a reader can say what it passed over

    def __contains__(self, name: str) -> bool:
        self.looked_up.add(name)
        return name in self._last

    def values(self, *names: str) -> Words | None:
        """What follows the first of `names` that is there."""
        self.looked_up.update(names)
        return next((self._last[name] for name in names if name in self._last), None)

    def switch(self, name: str) -> bool:
        if stray := self._last.get(name):
            raise InputError(f"{name} takes no value, but is followed by {redact_argument(stray[0])[:40]!r}.")
        return name in self

    def text(self, *names: str) -> str | None:
        self.looked_up.update(names)
        name = next((name for name in names if name in self._last), None)
        if name is None:
            return None
        if len(self._last[name]) != 1:
            given = " ".join(map(redact_argument, self._last[name]))
            raise InputError(f"{name} takes one value, not {given or 'none'}.")
        return self._last[name][0]

    def number(self, *names: str) -> int | float | None:
        """An int where the value is whole, as in `1e6`."""
        text = self.text(*names)
        if text is None:
            return None
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"{names[0]} takes a number, not {text!r}.")
        return int(number) if number.is_integer() else number

    def count(self, *names: str) -> int | None:
        number = self.number(*names)
        if isinstance(number, float) or (number is not None and number < 1):
            raise InputError(f"{names[0]} takes a whole number above zero, not {number}.")
        return number

    def redacted(self) -> Words:
        """The words, with a marker in place of anything that looks like a secret."""
        words: list[str] = []
        for flag in self.flags:
            if is_secret_flag(flag_name(flag)) and flag_values(flag):
                words += [flag[0].partition("=")[0], REDACTED]
            else:
                words += [redact_argument(word) for word in flag]
        return tuple(words)
