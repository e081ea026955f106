"""Reads an ms-swift run from its arguments, and from the Hugging Face config of the model that they name."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.errors import OWN_SCRIPT, InputError
from autotune.files import parse_mapping, read_mapping
from autotune.job.lora import Lora, linear_modules
from autotune.knobs.config import KNOBS
from autotune.knobs.kernels import has_expert_biases
from autotune.models.huggingface import download_config, read_hf_config
from autotune.models.model import Model
from autotune.trainers.arguments import Arguments, is_flag
from autotune.trainers.ms_swift.flags import (
    DEFAULTS,
    Fields,
    argument_of,
    as_switch,
    knob_values,
    parse_fields,
)
from autotune.trainers.shell import Word, looks_unexpanded, statements
from autotune.trainers.values import Values
from autotune.trainers.values.flags import from_fields
from autotune.trainers.values.source import Source
from autotune.trainers.varying_rows import FULL_ROWS_NOTE, VARYING_ROWS

NAME = "ms-swift"
_COMMAND = re.compile(r"(?:^|[\s/`'\"])_?megatron[ /](sft|pt|rlhf)\b")
_PRINTED_COMMAND = re.compile(r"^run sh: `(.*)`$", re.MULTILINE)  # It is at the top of ms-swift's log.
# The arguments that change a run's cost in ways that the predictor lacks, with the values that do not.
_UNMODELLED = {
    **dict.fromkeys(("freeze_parameters", "freeze_parameters_regex", "trainable_parameters"), ()),
    **dict.fromkeys(("trainable_parameters_regex", "sequence_packing_scheduler", "new_special_tokens"), ()),
    **dict.fromkeys(("mlp_padding_free", "mtp_num_layers", "moe_expert_capacity_factor"), ()),
    **dict.fromkeys(("megatron_extra_kwargs", "optimizer_cuda_graph"), ()),
    "freeze_parameters_ratio": ("0.0",),
    "task_type": ("causal_lm",),
    "tuner_type": ("full", "lora"),
}
_UNPRICED_LORA = {"modules_to_save": (), "target_regex": (), "lora_dtype": (), "lora_bias": ("none",)}
_JOB = ("model", "global_batch_size", "max_length", "packing", "packing_length", "lora_rank", "torch_dtype")
_READ = {*_JOB, *_UNMODELLED, *_UNPRICED_LORA, *map(argument_of, DEFAULTS), "target_modules", "lora_dropout"}


def read_command(text: str) -> Source | None:
    """Returns None unless the text has an ms-swift command."""
    if printed := _PRINTED_COMMAND.search(text):
        text = printed[1]
    uncommented = re.sub(r"(?m)^\s*#.*$", "", text)
    if not _COMMAND.search(uncommented) or re.search(r"--(hidden.size|num.layers)\b", uncommented):
        return None
    commands = [each for each in statements(uncommented) if isinstance(each, list) and _kind(each)]
    if len(commands) != 1:
        raise InputError(f"It launches {len(commands)} ms-swift runs. Keep the one to tune. {OWN_SCRIPT}")
    words = [word.text for word in commands[0]]
    start = next(at for at in range(len(words)) if _kind(commands[0][: at + 1])) + 1
    fields = parse_fields(words[start:]) | {"rlhf_type": _kind(commands[0]) == "rlhf"}
    hidden = [word for word in words[start : start + 1] if not is_flag(word)]
    hidden += [f"--{name}" for name, value in fields.items() if _hides_settings(name, value)]
    if hidden:
        raise InputError(f"{hidden[0]:.40} has settings in a variable or in another file. {OWN_SCRIPT}")
    per_node, nodes = (_size(name, uncommented) for name in ("nproc_per_node", "nnodes"))
    nodes = nodes if re.search("nnodes", uncommented, re.IGNORECASE) else 1
    fields.setdefault("tuner_type", fields.get("train_type", "full"))  # its name before 4.0
    return read_run(fields)._replace(gpus=per_node and nodes and per_node * nodes, gpus_per_node=per_node)


def read_run(fields: Fields) -> Source:
    _refuse_other_runs(fields)
    config_file = _config_file(fields)
    config = read_mapping(config_file)
    model, unmodelled = _model(config_file, config, Path(str(fields["model"])).name)
    packed = _is_on(fields, "packing", False)
    length = (packed and fields.get("packing_length")) or fields.get("max_length")
    job = {"global_batch_size": fields.get("global_batch_size") or 16, **_precision(fields, config)}
    job["seq_length"] = length or config.get("max_position_embeddings")
    values = knob_values(fields) | from_fields(job) | _checkpoint(fields)
    if "seq_length" not in values:
        raise InputError("--max_length is missing.")
    if job.get("fp16") and fields.get("apply_query_key_layer_scaling") is None:
        values["apply_query_key_layer_scaling"] = True
    if has_expert_biases(model) and values["moe_grouped_gemm"]:  # ms-swift then overrides the flag.
        values["bias_dropout_fusion"] = False
    lora = _lora(fields, model)
    unmodelled += [f"this option of ms-swift ({flag})" for flag in _in_use(fields, _UNMODELLED)]
    if options := list(_unpriced_lora(fields, model)) if lora else []:
        unmodelled.append(f"LoRA with these options ({', '.join(options)})")
    recipe = json.dumps({NAME: {"lora": lora and lora.model_dump(), "packed": packed}})
    data = fields.get("dataset")
    files = [data] if isinstance(data, str) else data or []
    return Source(
        values,
        model=model.but(details=model.details.but(recipe=recipe)),
        lora=lora,
        packed=packed,
        data_file=files[0] if len(files) == 1 else None,
        unmodelled=tuple(unmodelled),
        rules=VARYING_ROWS,  # Its packed rows are not padded either.
        notes=() if packed else (FULL_ROWS_NOTE,),
    )


def _kind(command: list[Word]) -> str | None:
    found = _COMMAND.search(" ".join(word.text for word in command))
    return found[1] if found and command[0].text != "echo" else None


def _hides_settings(name: str, value: Any) -> bool:
    """A variable after a flag's own value may hold more flags."""
    words = value if isinstance(value, list) else [str(value)]
    return any(map(looks_unexpanded, words if name in _READ else words[1:]))


def _size(name: str, text: str) -> int | None:
    found = re.findall(rf"\b{name}[= ]['\"]?([1-9]\d{{0,5}})\b", text, re.IGNORECASE)
    return int(found[-1]) if found else None


def _is_on(fields: Fields, name: str, default: bool) -> bool:
    value = as_switch(default if fields.get(name) is None else fields[name])
    if not isinstance(value, bool):
        raise InputError(f"--{name} takes true or false, not {value!s:.40}.")
    return value


def _refuse_other_runs(fields: Fields) -> None:
    if fields.get("rlhf_type"):
        raise InputError(
            "autotune tunes ms-swift's `megatron sft` and `megatron pt`, but not `megatron rlhf`."
        )
    if _is_on(fields, "use_megatron_fsdp", False) or fields.get("optimizer", "adam") != "adam":
        raise InputError("autotune tunes ms-swift only with Adam, and without --use_megatron_fsdp.")
    extra = fields.get("megatron_extra_kwargs") or {}
    extra = extra if isinstance(extra, dict) else parse_mapping(str(extra), "--megatron_extra_kwargs")
    if knobs := [name for name in extra if name in KNOBS and not KNOBS[name].held]:
        raise InputError(
            f"--megatron_extra_kwargs sets {knobs[0]}, which would override every trial's value."
        )


def _config_file(fields: Fields) -> Path:
    if not isinstance(name := fields.get("model_dir") or fields.get("model"), str):
        raise InputError("--model is missing, and ms-swift takes the model's shape from it.")
    if (file := Path(name).expanduser() / "config.json").is_file():
        return file
    if name.count("/") != 1 or name.startswith(("/", ".")):
        raise InputError(f"--model {name} has no config.json on this machine.")
    return download_config(name)


def _model(file: Path, config: Fields, name: str) -> tuple[Model, list[str]]:
    """A model that the predictor lacks is read as a plain GPT of its sizes, and listed as unmodelled."""
    try:
        return read_hf_config(file, name).model, []
    except InputError as refusal:
        text = config.get("text_config") or config.get("llm_config") or config
        names = {"num_layers": "num_hidden_layers", "num_query_groups": "num_key_value_heads"}
        names |= {"ffn_hidden_size": "intermediate_size", "kv_channels": "head_dim"}
        names |= {"moe_ffn_hidden_size": "moe_intermediate_size", "moe_router_topk": "num_experts_per_tok"}
        names |= {key: key for key in ("hidden_size", "num_attention_heads", "vocab_size")}
        sizes = {ours: text.get(theirs) for ours, theirs in names.items()}
        sizes["num_moe_experts"] = text.get("num_experts") or text.get("n_routed_experts")
        sizes |= {"position_embedding_type": "rope", "add_bias_linear": False}
        try:
            model = Model.from_megatron(
                {k: v for k, v in sizes.items() if v is not None}, name=name, family="gpt"
            )
        except InputError:
            raise refusal from None
        return model, [f"this architecture ({config.get('model_type')})"]


def _precision(fields: Fields, config: Fields) -> Values:
    dtype = str(fields.get("torch_dtype") or config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    is_bf16 = _is_on(fields, "bf16", "bfloat16" in dtype) and not _is_on(fields, "fp16", False)
    values: Values = {"bf16" if is_bf16 else "fp16": True}
    if fields.get("fp8_format"):
        values |= {"fp8": fields["fp8_format"], "fp8_recipe": fields.get("fp8_recipe", "delayed")}
    return values | ({"fp4": fields["fp4_format"], "fp4_recipe": "nvfp4"} if fields.get("fp4_format") else {})


def _checkpoint(fields: Fields) -> Values:
    """Weights alone load under any layout. Only `--finetune false` resumes an optimizer."""
    folder = fields.get("mcore_adapter") or fields.get("mcore_model")
    if not folder or _is_on(fields, "finetune", True):
        return {}
    switches = ("no_load_optim", "dist_ckpt_optim_fully_reshardable")
    return {"load": folder} | {name: True for name in switches if _is_on(fields, name, False)}


def _in_use(fields: Fields, harmless: dict[str, Any]) -> Iterator[str]:
    for name, usual in harmless.items():
        if as_switch(value := fields.get(name)) and str(value) not in usual:
            words = map(str, value if isinstance(value, list) else [value])
            yield shlex.join(Arguments([f"--{name}", *words]).redacted())[:80]


def _targets(fields: Fields) -> list[str]:
    given = fields.get("target_modules") or "all-linear"
    return given if isinstance(given, list) else [given]


def _lora(fields: Fields, model: Model) -> Lora | None:
    if fields.get("tuner_type") != "lora":
        return None
    present = linear_modules(model)
    linears = [name for name in present if name != "router"]
    groups = {"all-linear": linears, "all-router": ["router"]}
    names = [name for given in _targets(fields) for name in groups.get(given, [given]) if name in present]
    lora = {"rank": _number(fields, "lora_rank", 8), "targets": names or linears}
    return Lora.parse(lora | {"share_expert_adapters": model.moe is None}, "Its LoRA").on(model)


def _unpriced_lora(fields: Fields, model: Model) -> Iterator[str]:
    if dropout := _number(fields, "lora_dropout", 0.05):
        yield f"--lora_dropout {dropout:g}"
    if model.moe:
        yield "an adapter for each expert"
    known = ("all-linear", "all-router", *linear_modules(model))
    yield from [f"target {name:.60}" for name in _targets(fields) if name not in known][:3]
    yield from _in_use(fields, _UNPRICED_LORA)


def _number(fields: Fields, name: str, default: float) -> float:
    try:
        number = float(fields.get(name, default))
    except (TypeError, ValueError):
        raise InputError(f"--{name} takes a number, not {fields[name]!s:.40}.") from None
    return int(number) if number.is_integer() else number
