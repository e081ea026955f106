"""A model as Megatron-LM's arguments, in both directions. The model's blocks declare their own settings."""

import re
from typing import Any

from autotune.errors import InputError
from autotune.models.details import Details
from autotune.models.megatron import MEGATRON_SETTINGS
from autotune.models.model import Model
from autotune.models.presets import PRESETS, preset
from autotune.trainers.values import Values, hybrid
from autotune.trainers.values.settings import DEFAULTS, SHORTHANDS, spelling_of
from autotune.trainers.values.source import Source
from autotune.trainers.values.vocabulary import read_vocabulary

USUAL_ROPE_FACTOR = 8
# No flag sets these, so an export carries them in a comment.
UNSPELLED = ("name", "family", "num_tokentypes", "max_position_embeddings")
BALANCING_LOSSES = ("moe_router_load_balancing_type", "moe_aux_loss_coeff")
# Megatron-LM gives plain YaRN the arguments of latent attention's YaRN.
_YARN_ARGUMENTS = {f"yarn_{name}": name for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")}
# Megatron-LM ignores each of these numbers without its switch.
_SWITCHED = {"num_query_groups": "group_query_attention", "rope_scaling_factor": "use_rope_scaling"}
# These settings tell one preset from another.
_PRESET_SHAPE = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("kv_channels", "position_embedding_type", "gated_linear_unit", "add_bias_linear", "add_qkv_bias"),
    *("qk_layernorm", "share_embeddings_and_output_weights", "kv_lora_rank"),
    *("num_moe_experts", "moe_ffn_hidden_size", "moe_router_topk"),
    *("hybrid_layer_pattern", "mamba_state_dim", "mamba_num_heads", "linear_num_value_heads"),
)


def model_values(model: Model, seq_length: int) -> Values:
    """Returns the arguments that make Megatron-LM build this model. Most defaults are left out."""
    own = model.to_megatron()
    if own.get("num_query_groups") == own["num_attention_heads"]:
        del own["num_query_groups"]
    # A reader looks for the main sizes first.
    values: Values = dict.fromkeys(("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads"))
    values |= {key: own[key] for key in ("normalization", "position_embedding_type")}
    for switch in ("swiglu", "quick_geglu", "squared_relu"):
        values[switch] = SHORTHANDS[switch].items() <= own.items()
    own["max_position_embeddings"] = max(seq_length, model.max_position_embeddings or 0)
    for key, value in own.items():
        if value == DEFAULTS[key]:
            continue
        if key in _SWITCHED:
            values[_SWITCHED[key]] = True
        # Megatron-LM parses some of a config's floats, such as the interpolation factor, as integers.
        is_whole = key in Details.model_fields and isinstance(value, float) and value.is_integer()
        values[_YARN_ARGUMENTS.get(key, key)] = int(value) if is_whole else value
    if model.hybrid:
        values["spec"] = hybrid.SPEC
    return values | {"bert_binary_head": not model.masked_lm or bool(model.num_tokentypes)}


def release_guard(model: Model) -> Values:
    """Returns an argument that does nothing, but that the releases which would drop the rope scaling refuse.

    `pretrain_gpt.py` passes the interpolation factor on from 0.19, and Llama 3's factor from 0.20.1.
    """
    details = model.details
    has_own_factor = details.rope_scaling_factor not in (None, USUAL_ROPE_FACTOR)
    at_risk = details.seq_len_interpolation_factor or has_own_factor
    return {"original_max_position_embeddings": 8192} if at_risk else {}


def unspelled_part(model: Model) -> str | None:
    """Names the part of the model that no argument can ask for, if there is one."""
    own = model.to_megatron()
    if model.masked_lm and model.num_tokentypes not in (0, 2):
        return f"type_vocab_size={model.num_tokentypes}"
    if model.own_layer_spec:
        return model.own_layer_spec
    if own["gated_linear_unit"] and own["activation_func"] == "gelu":
        return "a GELU gate"
    if any(own.get(key, DEFAULTS[key]) != DEFAULTS[key] for key in ("beta_fast", "beta_slow")):
        return f"YaRN beta_fast={own['beta_fast']:g} and beta_slow={own['beta_slow']:g}"
    if (factor := model.details.seq_len_interpolation_factor) and factor != int(factor):
        return f"linear rope scaling by factor={factor:g}, which is not a whole number"
    return model.unexpressed


def read_model(source: Source, name: str) -> tuple[Model, list[str]]:
    """Returns the model that Megatron would build, and a warning for each assumption that it took."""
    values = dict(source.values)
    if pattern := hybrid.read_pattern(values, source.script):
        values |= {hybrid.PATTERN: str(pattern), "num_layers": len(pattern.layers)}
    values = _core_values(values)
    tokenizer, has_binary_head = values.get("tokenizer_type", ""), values.get("bert_binary_head", True)
    encoder = re.search(r"bert|(?<![a-z])esm", source.script.lower().rpartition("/")[2])
    if encoder or tokenizer.startswith("Bert") or not has_binary_head:
        family = "esm2" if values.get("position_embedding_type") == "rope" else "bert"
        values["num_tokentypes"] = 2 if has_binary_head else 0
    else:
        family = "llama" if values.get("gated_linear_unit") else "gpt"
        values["num_tokentypes"] = 0

    details = {"token_dropout": family == "esm2" and _has_token_dropout(source)}
    for key in Details.model_fields.keys() & MEGATRON_SETTINGS.keys():
        if isinstance(values.get(key), str):  # a shell variable
            values[key], details["recorded"] = None, False
    rest = source.own_layers | {"details": details | source.own_layers.get("details", {})}
    model = Model.from_megatron(values | {"vocab_size": 1}, name=name, family=family, **rest)

    alike = (
        key for key, (_, *sizes) in PRESETS.items() if sizes[:2] == [model.num_layers, model.hidden_size]
    )
    twin = next((m for m in map(_unscaled_preset, alike) if _outline(m) == _outline(model)), None)
    size, warnings = read_vocabulary(source, twin.vocab_size if twin else None)
    if family == "gpt" and not (pattern or source.script or source.facts or tokenizer.startswith("GPT")):
        warnings.insert(
            0,
            "Read as a GPT, because the file names no script. For a BERT or an ESM-2, start the file with "
            "`pretrain_bert.py`.",
        )
    facts = {key: source.facts[key] for key in UNSPELLED if key in source.facts}
    if model.learned_positions:
        facts.pop("max_position_embeddings", None)
    name = twin.name if twin and twin.vocab_size == size else name
    return Model.parse(model.model_dump() | {"name": name, "vocab_size": size} | facts), warnings


def _core_values(given: Values) -> Values:
    """Applies the rules by which Megatron-LM and its forks turn their arguments into Megatron-Core's."""
    for key in ("num_layers", "hidden_size", "num_attention_heads"):
        if key not in given:
            raise InputError(f"{spelling_of(key).flag} is missing.")
    values = given | {key: given[argument] for key, argument in _YARN_ARGUMENTS.items() if argument in given}
    for key, default in (("num_query_groups", 1), ("rope_scaling_factor", USUAL_ROPE_FACTOR)):
        values[key] = given.get(key, default) if given.get(_SWITCHED[key]) else None
    values["num_query_groups"] = given.get("num_key_value_heads", values["num_query_groups"])
    if given.get("swiglu"):
        values.setdefault("ffn_hidden_size", int(4 * given["hidden_size"] * 2 / 3 / 64) * 64)
    if gate := given.get("glu_activation"):
        values |= {"gated_linear_unit": True, "activation_func": "silu" if gate == "swiglu" else "gelu"}
    # Several losses cost the same as one.
    return values | {key: next(iter(given[key]), None) for key in BALANCING_LOSSES if key in given}


def _has_token_dropout(source: Source) -> bool:
    """Our pretrain_esm2.py has it only on request. Any other script is taken to train ESM-2 as published."""
    of_script = source.values.get("token_dropout", not source.script.endswith("pretrain_esm2.py"))
    return bool(source.facts.get("token_dropout", of_script))


def _unscaled_preset(name: str) -> Model:
    """Returns the preset without YaRN. Folder names hold a preset's name, and predate YaRN in the presets."""
    model = preset(name).model
    return model.but(position_embedding_type="rope") if model.rotary else model


def _outline(model: Model) -> list[Any]:
    own = model.to_megatron()
    kinds = (model.family, model.own_layer_spec, {type(block) for block in model.blocks})
    return [*kinds, own["activation_func"] == "squared_relu", *map(own.get, _PRESET_SHAPE)]
