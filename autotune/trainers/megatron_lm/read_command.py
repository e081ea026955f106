"""Finds Megatron-LM's arguments in what people paste: a command, bare flags, Bash arrays or a JSON list."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from autotune.errors import InputError
from autotune.files import parse_yaml
from autotune.redaction import redact_argument
from autotune.trainers.arguments import Arguments, flag_name, is_flag, joined
from autotune.trainers.shell import Assignment, Word, split, statements
from autotune.trainers.values.flags import key_of, parse
from autotune.trainers.values.free_flags import is_free
from autotune.trainers.values.others import listed, passed_over
from autotune.trainers.values.settings import KINDS
from autotune.trainers.values.source import Source

MAX_WORDS = 100_000
FACTS = "# autotune: "  # starts a line of JSON in our own export, with the facts that no flag holds
_LAUNCH_ESM2 = """if [[ ${BASH_SOURCE[0]:-} == "$0" ]]; then
  torchrun "${TORCHRUN_ARGS[@]}" "$(dirname "$0")/pretrain_esm2.py" "${MEGATRON_ARGS[@]}" "$@"
fi
"""
_INSTEAD = (
    "Scripts are never run by --from. Give yours after `--`, as in `autotune -- bash train.sh`. Or pass the "
    "expanded command (put `echo` before torchrun and save what it prints), or the log of a run."
)
_MODEL_FLAGS = ("--hidden-size", "--num-layers", "--encoder-num-layers")
_LAUNCHER_FLAG = re.compile(
    r"--(nproc-per-node|nnodes|node-rank|master-\w+|rdzv-\w+|standalone|max-restarts)"
)
_REFERENCE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\])?\}")
# What a word processor or a chat makes of a flag's two dashes.
_LONG_DASH = re.compile(r"(?<![^\s\"'(])(?:-?[\u2010-\u2015\u2212]{1,2}-?)(?=[a-z])")
_SBATCH_NODES = re.compile(r"^#SBATCH\b[^#\n]*?\s(?:--nodes[= ]|-N ?)\s*([1-9]\d{0,5})\b", re.MULTILINE)
_CODE_FENCE = re.compile(r"^ *```\w* *$", re.MULTILINE)

FlagLists = dict[str, list[Word]]  # the script's arrays and strings of flags, by variable name
_NEW_MOE_DEFAULTS = {
    "moe_grouped_gemm": "--moe-grouped-gemm",
    "moe_token_dispatcher_type": "--moe-token-dispatcher-type alltoall",
}


def launch_esm2(token_dropout: bool, packed: bool = False) -> str:
    """Returns the end of an ESM-2 export. These two flags go here, since only that script knows them."""
    own = ["--token-dropout"] * token_dropout + ["--packed"] * packed
    return _LAUNCH_ESM2.replace('"$@"', " ".join([*own, '"$@"']))


def read_command(text: str) -> Source:
    for token_dropout, packed in itertools.product((False, True), repeat=2):
        text = text.replace(launch_esm2(token_dropout, packed).strip(), "")
    text = _LONG_DASH.sub("--", text)
    before, script, after = _around_script(_command(text))
    notes = list(_check_words(after))
    launcher = Arguments(word.text for word in before + after)
    flags = [
        f for f in Arguments(word.text for word in after).flags if not _LAUNCHER_FLAG.match(flag_name(f))
    ]
    if flags and not is_flag(flags[0][0]):
        raise InputError(f"{redact_argument(flags[0][0])[:40]!r} follows the script, but is not a flag.")
    per_node = _size(launcher, "--nproc-per-node")
    one_node = "--nnodes" not in launcher and not any(word.unexpanded for word in before)
    nodes = 1 if one_node else _size(launcher, "--nnodes")
    if (asked := _SBATCH_NODES.search(text)) and int(asked[1]) != nodes:
        named = _size(launcher, "--nnodes")
        nodes = named or int(asked[1])
        notes.append(
            f"#SBATCH asks for {asked[1]} nodes, and torchrun's --nnodes is {named or 'no number'}. "
            f"It is read as {nodes}."
        )
    gpus = per_node * nodes if per_node and nodes else None
    typed = joined(flags)
    notes += passed_over(Arguments(typed))
    variables = {
        key_of(flag_name(flag)) for flag in flags if "$" in "".join(flag) and is_free(flag_name(flag))
    }
    values = parse(typed, needed=KINDS.keys() - variables)
    facts = _facts(text)  # Only our own exports have these, and their flags mean what we meant.
    if values.get("num_moe_experts") and not (facts or values.keys() >= _NEW_MOE_DEFAULTS.keys()):
        unset = " ".join(flag for key, flag in _NEW_MOE_DEFAULTS.items() if key not in values)
        notes.append(
            f"These flags are read with Megatron-LM's defaults up to 0.20. On 0.21 or later, add `{unset}`, "
            "which it assumes, or start from the run's log."
        )
    return Source(values, typed, script, gpus, per_node, facts=facts, notes=tuple(notes))


def _check_words(words: list[Word]) -> Iterator[str]:
    """Allows a variable only as the value of a flag that costs nothing. Elsewhere it could hide flags."""
    kept: list[str] = []
    refused: list[str] = []
    for before, word in zip([Word(""), *words], words, strict=False):
        if re.fullmatch(r"-[a-z]+(-[a-z]+)+", word.text):
            raise InputError(f"{word.text} starts with one dash, and Megatron's flags have two.")
        flag = word.text if is_flag(word.text) else before.text if "=" not in before.text else ""
        shown = redact_argument(word.text)  # a `$` or a `*` in a password looks like shell syntax
        names = [name if name in shown else shown for name in word.unexpanded]
        (kept if is_free(flag_name((flag,))) else refused).extend(names)
    if refused:
        raise InputError(
            f"The arguments hold unexpanded shell variables or patterns: {listed(refused, 5)}. {_INSTEAD}"
        )
    if kept:
        yield (
            f"autotune cannot expand {listed(kept, 5)}, so the export will hold that as plain text. Apply "
            "its diff to your own script."
        )


def _size(launcher: Arguments, flag: str) -> int | None:
    """Returns None for what only the launcher can resolve: `gpu`, a range of nodes, or a variable."""
    value = (launcher.by_name.get(flag) or ("",))[0]
    return int(value) if re.fullmatch(r"[1-9][0-9]{0,6}", value) else None


def _command(text: str) -> list[Word]:
    """Returns the command that launches training, or all the flags if there is no such command."""
    if not re.search(r"--(hidden.size|(encoder.)?num.layers)", text, re.IGNORECASE):
        raise _no_arguments(text)  # perhaps a log, whose prose would not parse as shell
    if re.match(r"\s*\[\s*['\"]", text) and isinstance(items := parse_yaml(text, "The list"), list):
        return [Word(str(word)) for word in items]
    lists: FlagLists = {}
    commands: list[list[Word]] = []
    bare: list[Word] = []  # flags on lines of their own
    parsed = statements(_CODE_FENCE.sub("", text))
    one_word_per_line = all(isinstance(statement, list) and len(statement) == 1 for statement in parsed)
    for statement in parsed:
        if isinstance(statement, Assignment):
            _assign(statement, lists)
            continue
        first = statement[0].text
        if is_flag(first.split(" ")[0]) or one_word_per_line:
            bare += _expand(statement, lists)
        elif first != "echo":
            if bare:
                shown = redact_argument(first)[:40]
                raise InputError(
                    f"The line that starts with {shown!r} stands among the flags, but is not a flag."
                )
            commands.append(list(_expand(statement, lists)))
    launches = [command for command in commands if _names_model(command) or _runs_script(command, bare)]
    distinct = {tuple(_around_script(command)[2]): command for command in launches}
    if len(distinct) > 1:
        raise InputError(f"It launches {len(distinct)} different runs. Keep the one to tune.")
    if distinct:
        return [*distinct.popitem()[1], *bare]
    words = [word for items in lists.values() for word in items] + bare
    if not _names_model(words):
        raise _no_arguments(text)
    return words


def _assign(assignment: Assignment, lists: FlagLists) -> None:
    """Records a variable that holds flags, or that starts empty and may collect some."""
    name, words = assignment.name, list(_expand(assignment.words, lists))
    starts_empty = not words and not assignment.conditional
    if not (name in lists or starts_empty or any(is_flag(word.text) for word in words)):
        return
    if assignment.conditional:
        raise InputError(f"{name} depends on a condition or a loop. {_INSTEAD}")
    if not assignment.appends:
        lists[name] = []
    lists.setdefault(name, []).extend(words)
    _check_length(len(lists[name]))


def _no_arguments(text: str) -> InputError:
    hint = _INSTEAD if "$" in text else "Pass the arguments of a training run, or the log of its rank 0."
    return InputError(f"It has no Megatron-LM arguments such as --num-layers, and no argument dump. {hint}")


def _expand(words: list[Word], lists: FlagLists) -> Iterator[Word]:
    """Replaces a variable by its list of flags, and splits a quoted string that holds several."""
    total = 0
    for word in words:
        reference = _REFERENCE.fullmatch(word.text) if word.unexpanded else None
        if reference and (name := reference[1] or reference[2]) in lists:
            total += len(lists[name])
            _check_length(total)
            yield from lists[name]
        elif re.match(r"\s*--[\w-]+\s|.*\.py\s+(--|\$)", word.text, re.DOTALL) and len(split(word)) > 1:
            yield from _expand(split(word), lists)
        else:
            yield word


def _check_length(words: int) -> None:
    if words > MAX_WORDS:
        raise InputError(f"Its arguments expand to more than the limit of {MAX_WORDS:,} words.")


def _names_model(words: list[Word]) -> bool:
    return any(flag_name((word.text,)) in _MODEL_FLAGS for word in words)


def _runs_script(command: list[Word], bare: list[Word]) -> bool:
    """Says whether this is a launcher's line whose flags follow on their own lines, without backslashes."""
    return _names_model(bare) and bool(_around_script(command)[1])


def _around_script(command: list[Word]) -> tuple[list[Word], str, list[Word]]:
    """Splits a command into the launcher's words, the training script's name and Megatron's words."""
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
