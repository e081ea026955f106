"""A captured script as a job and a baseline. What is not modelled is held, not refused."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from autotune.errors import InputError
from autotune.knobs.config import KNOBS
from autotune.knobs.knob import Knob, Rule
from autotune.redaction import is_secret_flag
from autotune.space.rules import ExtraRules
from autotune.trainers.arguments import Arguments, flag_name, flag_values
from autotune.trainers.bridge import read as read_bridge
from autotune.trainers.captured import Captured
from autotune.trainers.megatron_lm import other_flags
from autotune.trainers.megatron_lm.knob_flags import flag_of
from autotune.trainers.megatron_lm.read_command import Command
from autotune.trainers.megatron_lm.read_log import as_flags
from autotune.trainers.megatron_lm.read_run import UserRun, from_values, interpret


def read_captured(captured: Captured, gpus: int | None, vocab_size: int | None) -> tuple[UserRun, list[str]]:
    """The run, and what in it is not modelled."""
    _refuse_without_training(captured)
    read = _read_bridge if captured.trainer == "bridge" else _read_megatron_lm
    run, unmodelled = read(captured, gpus, vocab_size)
    if captured.own_layers:
        unmodelled.append(f"your own layers ({', '.join(sorted(captured.own_layers))})")
    if captured.tokenizer_error and not vocab_size:
        warning = f"Your tokenizer did not load here ({captured.tokenizer_error[:200]})."
        run = replace(run, warnings=(warning, *run.warnings))
    return run, unmodelled


def _refuse_without_training(captured: Captured) -> None:
    """Bridge's releases keep the setting in different sections, and Megatron-LM has it at the top."""
    sections = [captured.values, *(value for value in captured.values.values() if isinstance(value, dict))]
    if any(section.get("skip_train") for section in sections):
        name = "skip_train" if captured.trainer == "bridge" else "--skip-train"
        raise InputError(
            f"Your command sets {name}, so it takes no training step and there is nothing to tune. "
            "Give the command that trains."
        )


def _read_bridge(captured: Captured, gpus: int | None, vocab_size: int | None) -> tuple[UserRun, list[str]]:
    model = dict(captured.values["model"])
    if captured.values["tokenizer"].get("use_tokenizer_vocab_size") or not model.get("vocab_size"):
        model |= {"vocab_size": captured.vocab_size or model.get("vocab_size"), "should_pad_vocab": True}
    model["vocab_size"] = vocab_size or model["vocab_size"]
    command = read_bridge.bridge_command(captured.values | {"model": model})
    command, unmodelled = _modelled_part(command, captured)
    run = replace(from_values(command, Path(captured.script).stem, gpus), trainer="bridge")
    return run, [*read_bridge.unmodelled(captured.values), *unmodelled]


def _read_megatron_lm(
    captured: Captured, gpus: int | None, vocab_size: int | None
) -> tuple[UserRun, list[str]]:
    values, typed = dict(captured.values), Arguments(captured.typed)
    size = vocab_size or values.get("padded_vocab_size") or captured.vocab_size
    parsed = as_flags({name: str(value) for name, value in values.items()})
    command, unmodelled = _modelled_part(Command(parsed, captured.script, vocab_size=size), captured)
    run = interpret(command, Path(captured.script).stem, gpus)
    if own := [_spelled(typed, flag) for flag in _own_settings(captured, typed)]:
        unmodelled.append(f"your own flags ({', '.join(own)})")
    # Derived values look like flags that the export drops.
    warnings = [w for w in run.warnings if "so does the export" not in w]
    warnings += other_flags.caveats(Arguments(other_flags.dropped(typed)))
    rules = _merged(other_flags.rules(typed), _missing_flags(captured))
    return replace(run, arguments=typed.redacted(), warnings=tuple(warnings), rules=rules), unmodelled


def _modelled_part(command: Command, captured: Captured) -> tuple[Command, list[str]]:
    """The nearest run that the predictor knows, and what that leaves out."""
    given, script = command.arguments, command.script
    found = other_flags.unmodelled(given, script)
    found += [
        other_flags.Unmodelled(_spelled(given, flag), "this setting")
        for flag in other_flags.in_use(given, other_flags.NOT_IN_TRIALS)
    ]
    left_out = {flag.split()[0] for flag, _ in found}
    words = [word for flag in given.flags if flag_name(flag) not in left_out for word in flag]
    if not {"--bf16", "--fp16"} & set(words):
        words.append("--bf16")
    command = command._replace(
        arguments=Arguments(words),
        script="pretrain_gpt.py" if Path(script).name in left_out else script,
        gpus=captured.gpus,
        gpus_per_node=captured.gpus_per_node,
    )
    first_flags = {reason: flag for flag, reason in reversed(found)}
    return command, [f"{reason} ({flag[:80]})" for reason, flag in reversed(first_flags.items())]


def _own_settings(captured: Captured, typed: Arguments) -> Iterator[str]:
    """The flags that the script added to Megatron's, but for those that only name a file or give a secret."""
    # The model has a field for this flag of our own pretrain_esm2.py, and it costs nothing.
    own = {flag_name((flag,)) for flag in captured.own_flags} - {"--token-dropout"}
    for flag in typed.flags:
        names_file = any(
            "/" in value or Path(captured.cwd, value[:200]).is_file() for value in flag_values(flag)
        )
        is_secret = is_secret_flag(flag_name(flag)) and flag_values(flag)
        if flag_name(flag) in own and not (names_file or is_secret):
            yield flag_name(flag)


def _spelled(arguments: Arguments, flag: str) -> str:
    if flag not in arguments:
        return flag
    return shlex.join(Arguments([flag, *(arguments.values(flag) or ())]).redacted())[:80]


def _missing_flags(captured: Captured) -> ExtraRules:
    """An older Megatron-LM cannot be given every knob."""

    def only_default(knob: Knob) -> list[Rule]:
        reason = f"Your Megatron-LM has no flag for {knob.name}."
        return [
            Rule(
                reason,
                lambda t: (
                    ~t.equals(knob.name, knob.null_means or knob.default) & ~t.equals(knob.name, knob.default)
                ),
            )
        ]

    def settable(knob: Knob) -> bool:
        spelling = flag_of(knob)
        return all(flag in captured.flags for flag in spelling.flags if flag not in spelling.rivals)

    return {name: only_default(knob) for name, knob in KNOBS.items() if not (knob.held or settable(knob))}


def _merged(*sources: ExtraRules) -> ExtraRules:
    return {name: [rule for source in sources for rule in source.get(name, ())] for name in KNOBS}
