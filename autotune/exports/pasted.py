"""Finds Megatron-LM's arguments in what people paste: a command, bare flags, Bash arrays or a JSON list."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.exports.arguments import Arguments, flag_name, is_flag
from autotune.exports.shell import Assignment, Word, split, statements
from autotune.files import parse_yaml

MAX_WORDS = 100_000
FACTS = "# autotune: "  # starts a line of JSON in our own export, with what no flag says
_INSTEAD = (
    "Scripts are never run. Pass the expanded command instead (put `echo` before torchrun and save what it "
    "prints), or the log of a run, which holds Megatron's argument dump."
)
_MODEL_FLAGS = ("--hidden-size", "--num-layers", "--encoder-num-layers")
_LAUNCHER_FLAG = re.compile(
    r"--(nproc-per-node|nnodes|node-rank|master-\w+|rdzv-\w+|standalone|max-restarts)"
)
_REFERENCE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\])?\}")
_OPENS, _CLOSES = ("if", "for", "while", "until", "case", "{"), ("fi", "done", "esac", "}")


class Launch(NamedTuple):
    """One run of Megatron-LM."""

    arguments: Arguments
    script: str = ""
    gpus: int | None = None
    gpus_per_node: int | None = None
    facts: dict[str, Any] = {}


def read_pasted(text: str) -> Launch:
    before, script, after = _around_script(_command(text))
    if unexpanded := list(dict.fromkeys(name for word in after for name in word.unexpanded)):
        listed = ", ".join(unexpanded[:5]) + ", ..." * (len(unexpanded) > 5)
        raise InputError(f"The arguments hold unexpanded shell variables or patterns: {listed}. {_INSTEAD}")
    launcher = Arguments(word.text for word in before + after)
    flags = [
        f for f in Arguments(word.text for word in after).flags if not _LAUNCHER_FLAG.match(flag_name(f))
    ]
    if flags and not is_flag(flags[0][0]):
        raise InputError(f"{flags[0][0][:40]!r} follows the script, but is not a flag.")
    per_node, nodes = (launcher.values(name) or (usual,) for name, usual in _SIZE_FLAGS.items())
    known = per_node[0].isdecimal() and int(per_node[0]) > 0
    gpus = int(per_node[0]) * int(nodes[0]) if known and nodes[0].isdecimal() else None
    arguments = Arguments(word for flag in flags for word in flag)
    return Launch(arguments, script, gpus or None, int(per_node[0]) if known else None, _facts(text))


_SIZE_FLAGS = {"--nproc-per-node": "unknown", "--nnodes": "1"}


def _command(text: str) -> list[Word]:
    if re.match(r"\s*\[\s*['\"]", text) and isinstance(listed := parse_yaml(text, "The list"), list):
        return [Word(str(word)) for word in listed]
    lists: dict[str, list[Word]] = {}
    commands: list[list[Word]] = []
    bare: list[Word] = []
    depth = 0
    parsed = statements(text)
    word_a_line = all(isinstance(statement, list) and len(statement) == 1 for statement in parsed)
    for statement in parsed:
        if isinstance(statement, Assignment):
            words = list(_expand(statement.words, lists))
            if _has_flags(words):
                _refuse_branch(depth, statement.name)
                lists[statement.name] = lists.get(statement.name, []) * statement.appends + words
                _check_length(lists[statement.name])
            continue
        first = statement[0].text
        depth += (first in _OPENS) - (first in _CLOSES)
        if first in ("then", "else", "do") and len(statement) > 1 and "=" in statement[1].text:
            _refuse_branch(depth * ("--" in statement[1].text), statement[1].text.partition("=")[0])
        if is_flag(first.split(" ")[0]) or word_a_line:
            bare += _expand(statement, lists)
        elif first != "echo":
            commands.append(list(_expand(statement, lists)))
    launches = [command for command in commands if _names_model(command) or _runs_script(command, bare)]
    distinct = {tuple(_around_script(command)[2]): command for command in launches}
    if len(distinct) > 1:
        raise InputError(f"It launches {len(distinct)} different runs. Keep the one to tune.")
    if distinct:
        return [*distinct.popitem()[1], *bare]
    words = [word for listed in lists.values() for word in listed] + bare
    if not _names_model(words):
        hint = _INSTEAD if "$" in text else "Pass the arguments of a training run, or its log."
        raise InputError(
            f"It has no Megatron-LM arguments such as --num-layers, and no argument dump. {hint}"
        )
    return words


def _expand(words: list[Word], lists: dict[str, list[Word]]) -> Iterator[Word]:
    """With the file's own lists of flags in place of their names, and quoted runs of flags split."""
    total = 0
    for word in words:
        reference = _REFERENCE.fullmatch(word.text) if word.unexpanded else None
        if reference and (name := reference[1] or reference[2]) in lists:
            total += len(lists[name])
            _check_length(range(total))
            yield from lists[name]
        elif re.match(r"\s*--[\w-]+\s|.*\.py\s+(--|\$)", word.text, re.DOTALL) and len(split(word)) > 1:
            yield from _expand(split(word), lists)
        else:
            yield word


def _check_length(words: Any) -> None:
    if len(words) > MAX_WORDS:
        raise InputError(f"Its arguments expand to more than the limit of {MAX_WORDS:,} words.")


def _refuse_branch(depth: int, name: str) -> None:
    if depth > 0:
        raise InputError(f"The flags in {name} depend on a condition, a loop or a function. {_INSTEAD}")


def _has_flags(words: list[Word]) -> bool:
    return any(is_flag(word.text) for word in words)


def _names_model(words: list[Word]) -> bool:
    return any(flag_name((word.text,)) in _MODEL_FLAGS for word in words)


def _runs_script(command: list[Word], bare: list[Word]) -> bool:
    """A launcher's line whose flags follow on lines of their own, without continuations."""
    return _names_model(bare) and bool(_around_script(command)[1])


def _around_script(command: list[Word]) -> tuple[list[Word], str, list[Word]]:
    """The launcher's words, the training script's name and Megatron's words."""
    texts = [word.text for word in command]
    end = next((i for i, word in enumerate(command) if _names_model([word])), len(command))
    scripts = [i for i in range(end) if texts[i].endswith(".py")]
    scripts = scripts or [i + 1 for i in range(end - 1) if texts[i] == "-m"][-1:]
    if scripts:
        return command[: scripts[0]], texts[scripts[0]], command[scripts[0] + 1 :]
    start = next((i for i, text in enumerate(texts) if is_flag(text)), len(command))
    return command[:start], "", command[start:]


def _facts(text: str) -> dict[str, Any]:
    line = next((line for line in text.split("\n") if line.startswith(FACTS + "{")), FACTS + "{}")
    try:
        return dict(json.loads(line.removeprefix(FACTS)))
    except (ValueError, RecursionError):
        raise InputError(f"The line that starts with `{FACTS.strip()}` is not valid JSON.") from None
