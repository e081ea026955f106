"""Reads the argument dump in a Megatron-LM log."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import click

from autotune.errors import InputError
from autotune.trainers.values.flags import from_fields, spell_all
from autotune.trainers.values.listed import unknown_values
from autotune.trainers.values.others import listed
from autotune.trainers.values.source import Source

_START = re.compile(r"-{8} arguments -{8}")
_END = re.compile(r"-{8} end of arguments -{8}")
# An entry is a name, dots and a value, after any prefix. Every name that we read is short enough for dots.
_ENTRY = re.compile(r"(?<![\w.])([A-Za-z_]\w*) \.+(?: (.*))?$", re.MULTILINE)
_BERT = re.compile(r"building BERT model|pretrain_bert\.py")
# An enumeration's member prints as `AttnBackend.flash` or `<CudaGraphModule.attn: 2>`.
_MEMBER = re.compile(r"<\w+\.(\w+): [^>]*>|^(?:AttnBackend|Fp[48]Recipe)\.(\w+)$")
_CONSTANTS = {"True": True, "False": False, "None": None, "[]": None}
_VOCABULARY = re.compile(r"padded vocab \(size: (\d+)\)")
_APPENDED_VOCABULARY = re.compile(r"^--vocab-size[ =]+(\d+)\s*$", re.MULTILINE)  # a user may append this line
_ADDS_TO_DUMP = re.compile("padded vocab|--vocab-size|building BERT|pretrain_bert")
_TASK_LABEL = re.compile(r" *\d+: ")
MAX_DUMP_LINES = 100_000  # with other ranks' lines among them


def read_dump(text: str) -> Source | None:
    """Reads the last complete dump, since a requeued job prints one each time it starts."""
    if not _START.search(text):
        return None
    ends = [match.start() for match in _END.finditer(text)]
    starts = [match.end() for match in _START.finditer(text, 0, ends[-1])] if ends else []
    if not starts:
        raise InputError("Its argument dump is cut short: the `end of arguments` line is missing.")
    if "\0" in text[starts[-1] : ends[-1]]:
        raise InputError(
            "Its argument dump has NUL bytes in it, so some settings may be lost. Use another log."
        )
    first_line = text.rfind("\n", 0, starts[-1]) + 1
    lines = click.unstyle(text[first_line : ends[-1]]).split("\n")[:-1]
    entries = _ENTRY.findall("\n".join(_whole_lines(lines)))
    values = from_fields({name: _value(printed.strip()) for name, printed in entries})
    size = _VOCABULARY.search(text, ends[-1]) or _APPENDED_VOCABULARY.search(text, ends[-1])
    unknown = unknown_values(values)
    return Source(
        values,
        script="pretrain_bert.py" if _BERT.search(text) else "",
        gpus=values.get("world_size"),
        vocab_size=int(size[1]) if size else None,
        unknown=unknown,
        notes=_notes(len(ends), [flag[0] for flag in spell_all(unknown)]),
    )


def _value(printed: str) -> Any:
    """Undoes Python's printing. Numbers stay text here, because only a setting's kind says which are."""
    text = _MEMBER.sub(lambda member: member[1] or member[2], printed)
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    return [item.strip(" '\"") for item in text.strip("[]").split(",")] if text.startswith("[") else text


def _notes(dumps: int, unknown: list[str]) -> tuple[str, ...]:
    note = (
        "A log shows Megatron's final settings, not what was typed. So the export has only the model, the "
        "batch, the knobs, the optimizer's numbers and the checkpoint flags. Apply its diff to your own "
        "script."
    )
    if unknown:
        note += (
            " The export also passes on these settings, which autotune neither knows nor predicts, and "
            f"which may change the model: {listed(unknown)}."
        )
    return (f"The log has {dumps} argument dumps. The last one was read.", note) if dumps > 1 else (note,)


def excerpt(lines: Iterable[str], headings: Sequence[str]) -> str:
    """Returns the part of a large log that matters: what follows each heading, and lines that add to it."""
    kept, wanted = [], 0
    for line in lines:
        if any(heading in line for heading in headings):
            wanted = MAX_DUMP_LINES
        if wanted or _ADDS_TO_DUMP.search(line):
            kept.append(line)
        wanted = 0 if "end of arguments" in line else max(wanted - 1, 0)
    return "".join(kept)


def _whole_lines(lines: list[str]) -> list[str]:
    """Joins the lines that `srun -l -u` tore, and drops other tasks'. The first is the dump's heading."""
    labelled = _TASK_LABEL.match(lines[0])
    label = labelled[0] if labelled else ""
    start = re.split("-{8}", lines[0].removeprefix(label))[0] + "  "  # how each entry starts
    whole = [""]
    for line in (line.removeprefix(label) for line in lines[1:] if line.startswith(label)):
        last, is_entry = whole[-1], _ENTRY.search(whole[-1])
        if line.startswith(start) or (line and start.startswith(line) and is_entry and is_entry[2]):
            whole.append(line)
        elif not (is_entry and is_entry[2]):  # torn before its value
            whole[-1] += line if last.startswith(start) or start.startswith(last) else f"\n{line}"
        elif labelled and (re.fullmatch(r"[\w.+-]*", line) or last.count("[") > last.count("]")):
            whole[-1] += line
        else:
            whole.append(line)
    return whole
