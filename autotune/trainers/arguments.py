"""A command line as the user typed it, split into its flags. Studies store the user's run in this form."""

import re
from collections.abc import Iterable

from autotune.redaction import REDACTED, is_secret_flag, redact_argument

Words = tuple[str, ...]  # one flag and its values


def is_flag(word: str) -> bool:
    return bool(re.match(r"--[A-Za-z][\w.-]*(=|$)", word))


def flag_name(words: Words) -> str:
    """Returns the flag's normal spelling: `--micro-batch-size` for `--Micro_Batch_Size=4`."""
    return words[0].partition("=")[0].lower().replace("_", "-")


def flag_values(words: Words) -> Words:
    _, equals, value = words[0].partition("=")
    return (value, *words[1:]) if equals else words[1:]


def joined(flags: Iterable[Words]) -> Words:
    return tuple(word for flag in flags for word in flag)


class Arguments:
    def __init__(self, words: Iterable[str]) -> None:
        groups: list[list[str]] = []
        for word in words:
            if is_flag(word) or not groups:
                groups.append([])
            groups[-1].append(word)
        self.flags: list[Words] = [tuple(group) for group in groups]  # as typed, in order
        # As in argparse, the last of a repeated flag wins.
        self.by_name = {flag_name(flag): flag_values(flag) for flag in self.flags}

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def redacted(self) -> Words:
        """Returns the words, with a marker in place of anything that looks like a secret."""
        words: list[str] = []
        for flag in self.flags:
            if is_secret_flag(flag_name(flag)) and flag_values(flag):
                words += [flag[0].partition("=")[0], REDACTED]
            else:
                words += [redact_argument(word) for word in flag]
        return tuple(words)
