"""A model's shape as Megatron-LM flags, in both directions."""

import re
from typing import Any

from autotune.errors import InputError
from autotune.models.model import Model
from autotune.models.presets import PRESETS, preset
from autotune.trainers.arguments import Arguments
from autotune.trainers.draft import Words
from autotune.trainers.megatron_lm.detail_flags import (
    detail_flags,
    read_details,
    release_guard,
    unspelled_details,
)
from autotune.trainers.megatron_lm.read_command import Command
from autotune.trainers.megatron_lm.variant_flags import VARIANT_FLAGS, read_variants, variant_flags
from autotune.trainers.megatron_lm.vocabulary import read_vocabulary

# The model's field: its flag, and Megatron's default where that is not derived from other fields.
_NUMBERS: dict[str, tuple[str, float | None]] = {
    "num_layers": ("--num-layers", None),
    "hidden_size": ("--hidden-size", None),
    "ffn_hidden_size": ("--ffn-hidden-size", None),
    "num_attention_heads": ("--num-attention-heads", None),
    "kv_channels": ("--kv-channels", None),
    "vocab_size": ("--vocab-size", None),
    "make_vocab_size_divisible_by": ("--make-vocab-size-divisible-by", 128),
    "rotary_base": ("--rotary-base", 10_000),
    "layernorm_epsilon": ("--norm-epsilon", 1e-5),
    "hidden_dropout": ("--hidden-dropout", 0.1),
    "attention_dropout": ("--attention-dropout", 0.1),
    "rotary_percent": ("--rotary-percent", 1.0),
    "glu_linear_offset": ("--glu-linear-offset", 0.0),
    "activation_func_clamp_value": ("--activation-func-clamp-value", None),
    "mtp_num_layers": ("--mtp-num-layers", 0),
}
# The model's field: its flag, and the value that the flag stands for.
_SWITCHES = {
    "gated_linear_unit": ("--swiglu", True),
    "add_bias_linear": ("--disable-bias-linear", False),
    "add_qkv_bias": ("--add-qkv-bias", True),
    "qk_layernorm": ("--qk-layernorm", True),
    "squared_relu": ("--squared-relu", True),
    "share_embeddings_and_output_weights": ("--untie-embeddings-and-output-weights", False),
}
MODEL_FLAGS = (*(flag for flag, _ in (*_NUMBERS.values(), *_SWITCHES.values())), *VARIANT_FLAGS)
# No flag says these, so an export carries them in a comment.
UNSPELLED = ("name", "family", "num_tokentypes", "max_position_embeddings")
_PRESET_SHAPE = (
    *("family", "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("kv_channels", "position_embedding_type", "own_layer_spec", *_SWITCHES),
)


def model_flags(model: Model, seq_length: int) -> list[Words]:
    """Returns the model's flags for a new run, whose release of Megatron-LM is not known."""
    return shape_flags(model, seq_length) + release_guard(model)


def shape_flags(model: Model, seq_length: int) -> list[Words]:
    flags: list[Words] = [
        (flag, str(getattr(model, name)))
        for name, (flag, default) in _NUMBERS.items()
        if getattr(model, name) != default
    ]
    if model.num_query_groups != model.num_attention_heads:
        flags += [("--group-query-attention",), ("--num-query-groups", str(model.num_query_groups))]
    flags += [
        ("--normalization", model.normalization),
        ("--position-embedding-type", model.position_embedding_type),
        ("--max-position-embeddings", str(max(seq_length, model.max_position_embeddings or 0))),
    ]
    flags += [(flag,) for name, (flag, value) in _SWITCHES.items() if getattr(model, name) == value]
    if model.gated_linear_unit and model.gate_activation == "quick_gelu":
        flags[flags.index(("--swiglu",))] = ("--quick-geglu",)
    if model.softmax_type != "vanilla":
        flags.append(("--softmax-type", model.softmax_type))
    if model.masked_lm and not model.num_tokentypes:
        flags.append(("--bert-no-binary-head",))
    return flags + variant_flags(model) + detail_flags(model)


def unspelled_part(model: Model) -> str | None:
    """What of the model no flag can ask for."""
    has_gelu_gate = model.gated_linear_unit and model.gate_activation == "gelu"
    if model.masked_lm and model.num_tokentypes not in (0, 2):
        return f"type_vocab_size={model.num_tokentypes}"
    return model.own_layer_spec or ("a GELU gate" if has_gelu_gate else unspelled_details(model))


def read_model(command: Command, name: str) -> tuple[Model, list[str]]:
    """The model that Megatron would build, under a preset's name where it is one, and what was assumed."""
    arguments = command.arguments
    shape = _shape(arguments) | command.own_layers
    tokenizer = arguments.text("--tokenizer-type") or ""
    encoder = re.search(r"bert|(?<![a-z])esm", command.script.lower().rpartition("/")[2])
    if encoder or tokenizer.startswith("Bert") or "--bert-no-binary-head" in arguments:
        shape["family"] = "esm2" if shape["position_embedding_type"] == "rope" else "bert"
        shape["num_tokentypes"] = 0 if "--bert-no-binary-head" in arguments else 2
    else:
        shape["family"] = "llama" if shape["gated_linear_unit"] else "gpt"

    details = read_details(arguments, shape["position_embedding_type"] == "yarn", "mla" in shape)
    details |= shape.get("details", {}) | {
        "token_dropout": shape["family"] == "esm2" and _drops_tokens(command)
    }
    model = Model.parse(shape | {"name": name, "vocab_size": 1, "details": details})
    twin = next((m for m in map(_unscaled_preset, PRESETS) if _outline(m) == _outline(model)), None)
    warnings = []
    told = command.script or command.facts or tokenizer.startswith("GPT")
    if model.family == "gpt" and not told:
        warnings.append("Read as a GPT. For a BERT or an ESM-2, start the file with `pretrain_bert.py`.")
    size, assumed = read_vocabulary(command, twin.vocab_size if twin else None)
    model = model.but(vocab_size=size)
    warnings += assumed
    if twin and twin.vocab_size == model.vocab_size:
        model = model.but(name=twin.name)
    facts = {key: command.facts[key] for key in UNSPELLED if key in command.facts}
    if model.learned_positions:
        facts.pop("max_position_embeddings", None)
    return Model.parse(model.model_dump() | facts), warnings


def _drops_tokens(command: Command) -> bool:
    """Our pretrain_esm2.py has a flag for it. Any other script is taken to train ESM-2 as published."""
    if "token_dropout" in command.facts:
        return bool(command.facts["token_dropout"])
    if command.script.endswith("pretrain_esm2.py"):
        return "--token-dropout" in command.arguments
    return "--no-token-dropout" not in command.arguments  # as a log's dump is read


def _unscaled_preset(name: str) -> Model:
    """The twin's name is in a study's folder name, so it stays as it was before the presets had YaRN."""
    model = preset(name).model
    return model.but(position_embedding_type="rope") if model.rotary else model


def _outline(model: Model) -> list[Any]:
    """What tells one preset from another."""
    experts = model.moe and (
        model.moe.num_moe_experts,
        model.moe.moe_ffn_hidden_size,
        model.moe.moe_router_topk,
    )
    return [*(getattr(model, name) for name in _PRESET_SHAPE), experts, model.mla and model.mla.kv_lora_rank]


def _shape(arguments: Arguments) -> dict[str, Any]:
    shape: dict[str, Any] = {}
    for name, (flag, default) in _NUMBERS.items():
        shape[name] = default if flag not in arguments else arguments.number(flag)
    shape |= {name: arguments.switch(flag) == value for name, (flag, value) in _SWITCHES.items()}
    shape["num_layers"] = arguments.count("--num-layers", "--encoder-num-layers")
    shape["layernorm_epsilon"] = arguments.number("--norm-epsilon", "--layernorm-epsilon") or 1e-5
    shape["max_position_embeddings"] = arguments.count("--max-position-embeddings")
    shape["normalization"] = arguments.text("--normalization") or "LayerNorm"
    shape["position_embedding_type"] = arguments.text("--position-embedding-type") or "learned_absolute"
    for name in ("num_layers", "hidden_size", "num_attention_heads"):
        if shape[name] is None:
            raise InputError(f"{_NUMBERS[name][0]} is missing.")
    if "--use-rotary-position-embeddings" in arguments:
        shape["position_embedding_type"] = "rope"
    if arguments.switch("--group-query-attention"):  # without it, Megatron ignores the count
        shape["num_query_groups"] = arguments.count("--num-query-groups") or 1
    # As Megatron-DeepSpeed, BigScience's fork and others spell them.
    if heads := arguments.count("--num-key-value-heads", "--num-kv-heads", "--num-attention-heads-kv"):
        shape["num_query_groups"] = heads
    if gate := arguments.text("--glu-activation"):
        shape |= {"gated_linear_unit": True, "gate_activation": "silu" if gate == "swiglu" else "gelu"}
    if "--use-rms-norm" in arguments or shape["normalization"].lower() == "rmsnorm":
        shape["normalization"] = "RMSNorm"
    if "--no-tie-embed-logits" in arguments:
        shape["share_embeddings_and_output_weights"] = False
    shape["ffn_hidden_size"] = shape["ffn_hidden_size"] or arguments.count("--intermediate-size")
    if shape["ffn_hidden_size"] is None and "--swiglu" in arguments:
        shape["ffn_hidden_size"] = int(4 * shape["hidden_size"] * 2 / 3 / 64) * 64
    if arguments.switch("--quick-geglu"):
        shape |= {"gated_linear_unit": True, "gate_activation": "quick_gelu"}
    shape["softmax_type"] = arguments.text("--softmax-type") or "vanilla"
    return shape | read_variants(arguments, shape["ffn_hidden_size"] or 4 * shape["hidden_size"])
