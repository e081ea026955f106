"""Turns the argument dump in a Megatron-LM log back into flags."""

import re
from collections.abc import Iterable

import click

from autotune.errors import InputError
from autotune.knobs.config import KNOBS
from autotune.trainers.arguments import Arguments
from autotune.trainers.megatron_lm.knob_flags import flag_of
from autotune.trainers.megatron_lm.read_command import Command
from autotune.trainers.spelling import Switch

_START = re.compile(r"-{8} arguments -{8}")
_END = re.compile(r"-{8} end of arguments -{8}")
# Whatever the launcher put in front, a name, dots and a value. No name that we read is too long for dots.
_ENTRY = re.compile(r"(?<![\w.])([A-Za-z_]\w*) \.+(?: (.*))?$", re.MULTILINE)
_BERT = re.compile(r"building BERT model|pretrain_bert\.py")
_MEMBER = re.compile(r"<\w+\.(\w+): [^>]*>|^(?:AttnBackend|Fp[48]Recipe)\.(\w+)$")
_DTYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.uint8": "fp8"}
_VOCABULARY = re.compile(r"padded vocab \(size: (\d+)\)")
_APPENDED_VOCABULARY = re.compile(r"^--vocab-size[ =]+(\d+)\s*$", re.MULTILINE)  # by its user
_ADDS_TO_DUMP = re.compile("padded vocab|--vocab-size|building BERT|pretrain_bert")
_TASK_LABEL = re.compile(r" *\d+: ")
MAX_DUMP_LINES = 100_000  # with other ranks' lines among them

# Values whose flag has another name, and flags that stand for a false value.
_RENAMED = {
    "fp8": "--fp8-format",
    "fp4": "--fp4-format",
    "layernorm_epsilon": "--norm-epsilon",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "use_layer_wise_distributed_optimizer": "--use-distributed-optimizer",
    "use_custom_fsdp": "--use-megatron-fsdp",
    "wide_residual_num_streams": "--wide-residual",
}
_WHEN_FALSE = {
    "add_bias_linear": "--disable-bias-linear",
    "accumulate_allreduce_grads_in_fp32": "--grad-reduce-in-bf16",
    "bert_binary_head": "--bert-no-binary-head",
    "muon_split_qkv": "--muon-no-split-qkv",
    "token_dropout": "--no-token-dropout",
    "load_optim": "--no-load-optim",
    "save_optim": "--no-save-optim",
    "fp8_wgrad": "--no-fp8-wgrad",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}


def has_dump(text: str) -> bool:
    return bool(_START.search(text))


def read_dump(text: str) -> tuple[Command, int]:
    """The last whole dump, since a requeued job prints one each time, and how many there are."""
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
    values = {name: value.strip() for name, value in _ENTRY.findall("\n".join(_whole_lines(lines)))}
    size = _VOCABULARY.search(text, ends[-1]) or _APPENDED_VOCABULARY.search(text, ends[-1])
    arguments = as_flags(values)
    script = "pretrain_bert.py" if _BERT.search(text) else ""
    vocab_size = int(size[1]) if size else None
    return Command(arguments, script, arguments.count("--world-size"), vocab_size=vocab_size), len(ends)


def excerpt(lines: Iterable[str]) -> str:
    """What we read of a log, which may be far larger: its dumps, and the lines that add to them."""
    kept, wanted = [], 0
    for line in lines:
        if "-- arguments --" in line or "Task Configuration" in line:
            wanted = MAX_DUMP_LINES
        if wanted or _ADDS_TO_DUMP.search(line):
            kept.append(line)
        wanted = 0 if "end of arguments" in line else max(wanted - 1, 0)
    return "".join(kept)


def _whole_lines(lines: list[str]) -> list[str]:
    """Joins the lines that `srun -l -u` tore, and drops other tasks'. The first is the dump's heading."""
    labelled = _TASK_LABEL.match(lines[0])
    label = labelled[0] if labelled else ""
    start = re.split("-{8}", lines[0].removeprefix(label))[0] + "  "  # of each entry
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


def as_flags(printed: dict[str, str]) -> Arguments:
    """Megatron's validated arguments, each as Python prints it, as the flags that give them."""
    values = dict(printed)
    if values.get("add_bias_linear", "True") == "True":
        values.pop("add_qkv_bias", None)  # Megatron derived it
    if values.get("virtual_pipeline_model_parallel_size", "None") == "None":
        values.pop("overlap_p2p_comm", None)  # and turned this off
    if values.get("position_embedding_type") == "yarn":
        values.pop("apply_rope_fusion", None)  # and this
    if values.get("transformer_impl") == "transformer_engine":
        del values["transformer_impl"]  # its default, which the user need not have asked for
    if values.get("pipeline_model_parallel_layout", "None") != "None":
        values.pop("virtual_pipeline_model_parallel_size", None)  # derived from it
    return Arguments(word for name, value in values.items() for word in _flag(name, value))


def _flag(name: str, value: str) -> list[str]:
    flag = _RENAMED.get(name, "--" + name.replace("_", "-"))
    if name in KNOBS:
        spelling = flag_of(KNOBS[name])
        if isinstance(spelling, Switch):
            return list(spelling.words({"True": True, "False": False}.get(value)))
        flag = spelling.flag
    if value == "False":
        return [_WHEN_FALSE[name]] if name in _WHEN_FALSE else []
    if value in ("None", "[]", ""):
        return []
    if value == "True":
        return [flag]
    # Types and enumerations print as `torch.float32`, `Fp8Recipe.mxfp8` or `<CudaGraphModule.attn: 2>`.
    value = _DTYPES.get(value) or _MEMBER.sub(lambda member: member[1] or member[2], value)
    if value.startswith("["):
        return [flag, *(item.strip(" '\"") for item in value.strip("[]").split(","))]
    return [f"{flag}={value}"]
