"""Reads Megatron-Bridge's config, in which every override has been applied.

Bridge prints it in its log, and saves it with each checkpoint as `run_config.yaml`.
"""

import json
import re
from typing import Any

from autotune.errors import InputError
from autotune.files import parse_mapping
from autotune.trainers.bridge.read_fine_tuning import FineTuning, data_file, read_fine_tuning
from autotune.trainers.values import Values
from autotune.trainers.values.flags import from_fields
from autotune.trainers.values.listed import unknown_values
from autotune.trainers.values.source import Source

Section = dict[str, Any]
HEADING = "Task Configuration"

_CONTAINER = re.compile(r"^_target_: *megatron\.(bridge|hub)\.[\w.]*ConfigContainer\s*$", re.MULTILINE)
# Both of these match the name of the model's class.
_REFUSED = {
    "a hybrid model": "FalconH1",
    "an encoder and a decoder, as in T5": "T5",
    "a multimodal model": r"VL|\dV|Omni|Audio|ASR|MIMO|Llava|Bagel",
    "distillation": "Distillation",
}
_MODELLED = re.compile(
    r"(Bridge)?GPT|MLA|Bert|(Code)?Llama[23M]|Mi[sx]tral|Qwen[23]|DeepSeek(V[23]|Model)|KimiK2|Moonlight|Nemotron[34M]"
    r"|Gemma[23]?Model|OlMoE|(Hybrid|Mamba)(Model)?(Provider|Config)|Nemotron(H|Nano)"
)
_OWN_LAYERS: dict[str, Section] = {
    "Gemma2": {"norm_placement": "both"},
    "Gemma3": {"norm_placement": "both", "qk_layernorm": True},
    "OlMoE": {"qk_layernorm_across_heads": True},
}
# Bridge's names for what Megatron-LM's arguments call otherwise.
_RENAMED = {
    "rope_scaling": "use_rope_scaling",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
}
# The fields that this module reads, and those that have no bearing on what the model computes.
_ACCOUNTED_FOR = re.compile(
    r"add_binary_head|should_pad_vocab|interleaved_attn_pattern|(output_layer_|embedding_)?init_method|"
    r"(params|pipeline)_dtype|"
    r"autocast_dtype|fp[48]_param|batch_p2p_\w+|deallocate_pipeline_outputs|parallel_output|hf_model_\w+|"
    r"scatter_embedding_sequence_parallel|min_dynamic_context_parallel_size|rmsnorm_impl|\w+_func|timers|"
    r"generation_config|extra_checkpoint_metadata|builder|transformer|(bos|eos|pad)_token_id|mtp_enabled|"
    r"hetereogenous_dist_checkpoint|mtp_kd_logit_temperature|moe_router_qb_num_bins"
)
_STACK_SPECS = ("hybrid_stack_spec", "mamba_stack_spec")
# Fields that Megatron-LM has no flag for, each with the values that describe what it builds anyway.
_STOCK = {
    "transformer_layer_spec": r"(default|transformer_engine(_full)?|local)_layer_spec|get_gpt_\w+_spec"
    r"|get_transformer_block_with_experimental_attention_variant_spec",
    **dict.fromkeys(_STACK_SPECS, r"\w*(default|engine)_(hybrid|mamba)_stack_spec"),
    "activation_func": "gelu|fast_gelu|quick_gelu|silu|squared_relu",
    "mtp_ce_loss_weight": r"^1(\.0)?",
    "mtp_kl_loss_weight": r"^0(\.0)?",
    "moe_router_quantile_balancing_estimation_scope": "micro_batch",
}
_ATTENTION_BACKENDS = {1: "flash", 2: "fused", 3: "unfused", 4: "local", 5: "auto"}
_LAYOUT_LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}


def find_run_config(text: str) -> Section | None:
    """Finds the config in a file of its own, or in a log, where a line of dashes ends it."""
    starts = [match.start() for match in _CONTAINER.finditer(text)]
    if not starts:
        return None
    in_log = HEADING in text
    return parse_mapping(text[starts[-1] :].partition("\n-----")[0] if in_log else text, "Its config")


def read_config(document: Section) -> Source:
    """Reads the run. A model that the predictor lacks is read as a plain GPT, and listed as unmodelled."""
    model, kind = _section(document, "model"), _kind(document)
    if isinstance(document.get("mixed_precision"), str):
        raise InputError(
            "Its mixed_precision is still a preset's name, so Bridge has not applied its overrides yet. "
            "Pass the run_config.yaml in a checkpoint's folder."
        )
    of_model = model | _section(model, "transformer") | _section(document, "mixed_precision")
    fields: Section = {}
    for name in ("checkpoint", "dist", "optimizer", "ddp", "train"):
        fields |= _section(document, name)
    fields = {str(k): _plain(k, v) for k, v in (fields | of_model).items() if str(k)[:1].isalpha()}
    dataset = _section(document, "dataset")
    fields["create_attention_mask_in_dataloader"] = dataset.get("create_attention_mask", False)
    for name in ("use_distributed_optimizer", "overlap_param_gather", "use_megatron_fsdp"):
        fields[name] = any(_section(document, part).get(name) for part in ("ddp", "optimizer", "dist"))
    unexpressed = _own_functions(fields)
    own_layers = next((dict(own) for start, own in _OWN_LAYERS.items() if kind.startswith(start)), {})
    try:
        _respell(fields)
        _undo_derived(fields)
        gpus = _gpus(document, fields)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"Its model has a value that is missing or of the wrong kind: {error}.") from None
    values = from_fields(fields)
    # A recipe's fields are not flags. Bridge's export leaves them alone, and no other export can set them.
    unknown = (name for name in unknown_values(values) if name in of_model and name not in _STOCK)
    unexpressed += [name for name in unknown if not _ACCOUNTED_FOR.fullmatch(name)]
    fine_tuning, unpriced = read_fine_tuning(document, values)
    recipe = _recipe(document, fine_tuning)
    source = Source(
        values,
        script=_script(kind),
        gpus=gpus,
        own_layers=own_layers | {"details": {"unexpressed": unexpressed, "recipe": recipe}},
        unmodelled=(*_unmodelled(document), *unpriced),
    )
    if fine_tuning is None:
        return source
    return source._replace(
        lora=fine_tuning.lora,
        packed=fine_tuning.packing == "offline",
        data_file=data_file(document),
        rules=fine_tuning.rules(bool(values.get("calculate_per_token_loss"))),
        notes=fine_tuning.notes,
    )


def _section(document: Section, name: str) -> Section:
    section = document.get(name)
    return section if isinstance(section, dict) else {}


def _kind(document: Section) -> str:
    return str(_section(document, "model").get("_target_", "")).rpartition(".")[2]


def _script(kind: str) -> str:
    """Names the script of Megatron-LM's that builds the same class of model."""
    if re.match("Hybrid|Mamba|Nemotron(H|Nano)", kind):
        return "pretrain_hybrid.py"
    return "pretrain_bert.py" if kind.startswith("Bert") else "pretrain_gpt.py"


def _unmodelled(document: Section) -> list[str]:
    kind = _kind(document)
    found = [f"{what} ({kind})" for what, names in _REFUSED.items() if re.search(names, kind)]
    if not found and not _MODELLED.match(kind):
        found.append(f"this architecture ({kind or 'a model without a _target_'})")
    specs = {name: _plain(name, _section(document, "model").get(name)) for name in _STACK_SPECS}
    found += [f"a hybrid with its own layer spec ({spec})" for spec in _own_functions(specs)]
    if document.get("dpo"):
        found.append("preference training (dpo)")
    return found


def _plain(name: str, value: Any) -> Any:
    """Returns an enumeration's member as its name, and a type or a function as its path."""
    if isinstance(value, list):
        return [_plain(name, item) for item in value]
    if not isinstance(value, dict):
        return value
    if name == "attention_backend" and "_name_" not in value:
        return next((word for n, word in _ATTENTION_BACKENDS.items() if value.get("_args_") == [n]), "auto")
    return value.get("_name_") or value.get("_target_")


def _own_functions(fields: Section) -> list[str]:
    """Returns the `_STOCK` fields that have another value than Megatron-LM would use."""
    return [
        f"{name}={fields[name]!s:.80}"
        for name, stock in _STOCK.items()
        if fields.get(name) is not None
        and not re.fullmatch(rf"(.*[. ])?({stock})( at .*)?", str(fields[name]))
    ]


def _recipe(document: Section, fine_tuning: FineTuning | None) -> str:
    """Returns what an export needs to know of the recipe's precision, overlap and fine-tuning."""

    def written(name: str, value: Any) -> Any:
        if name.endswith("_dtype") and value:
            return {"_target_": _plain(name, value), "_call_": False}
        return _plain(name, value) if isinstance(value, dict) and "_name_" in value else value

    precision = {
        name: written(str(name), value) for name, value in _section(document, "mixed_precision").items()
    }
    parts = {"mixed_precision": precision, "comm_overlap": bool(_section(document, "comm_overlap"))}
    return json.dumps(parts | ({"fine_tuning": fine_tuning.model_dump()} if fine_tuning else {}), default=str)


def _respell(values: Values) -> None:
    """Renames the settings that are Bridge's own, and sets the switches that Megatron-LM would need."""
    for name, argument in _RENAMED.items():
        if (value := values.pop(name, None)) is not None:
            values[argument] = value
    activation = str(values.get("activation_func")).rpartition(".")[2]
    if activation == "squared_relu":
        values["gated_linear_unit"] = False
    elif not (values.get("gated_linear_unit") and activation in ("silu", "quick_gelu")):
        activation = "gelu"
    values["activation_func"] = activation
    values["share_embeddings_and_output_weights"] = bool(values.get("share_embeddings_and_output_weights"))
    values["group_query_attention"] = bool(values.get("num_query_groups"))
    values["max_position_embeddings"] = values.get("max_position_embeddings") or values["seq_length"]
    values["bert_binary_head"] = values.get("add_binary_head", True)
    values |= {f"no_{name}": not values.get(name, True) for name in ("load_optim", "save_optim")}
    if values.get("should_pad_vocab") is False:
        values["make_vocab_size_divisible_by"] = 1
    if isinstance(values.get("window_size"), int):  # Gemma 3's counts the query's own token
        values["window_size"] = [values["window_size"] - 1, 0]
        values["window_attn_skip_freq"] = sum(values.get("interleaved_attn_pattern") or ()) or None


def _undo_derived(values: Section) -> None:
    """Removes what Megatron-Core filled in, or keeps beside a switch that is off."""
    values.pop("main_grads_dtype", None)  # `grad_reduce_in_fp32` alone sets the buffer's type
    if values.get("pretrained_checkpoint"):  # Bridge turns it on by itself then, and saves it so
        values.pop("finetune", None)
    if not values.get("cpu_offloading"):
        values["cpu_offloading_num_layers"] = 0
    if not values.get("defer_embedding_wgrad_compute") or values.get("wgrad_deferral_limit") == -1:
        values["wgrad_deferral_limit"] = 0
    if values.get("microbatch_group_size_per_vp_stage") == values["pipeline_model_parallel_size"]:
        values["microbatch_group_size_per_vp_stage"] = None
    if isinstance(layout := values.get("pipeline_model_parallel_layout"), list):
        chunks = ("".join(_LAYOUT_LETTERS[part] for part in chunk) for chunk in layout)
        values["pipeline_model_parallel_layout"] = "|".join(chunks)
    elif layout and layout.endswith("PipelineParallelLayerLayout"):
        raise InputError(
            "Bridge saved only the class of its pipeline_model_parallel_layout. "
            "Put the recipe's own list or string in its place."
        )


def _gpus(document: Section, values: Section) -> int | None:
    sizes = (_section(document, name).get("data_parallel_size") for name in ("dataset", "comm_overlap"))
    gpus: int | None = next(filter(None, sizes), None)
    for name in ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"):
        gpus = gpus and int(gpus) * int(values.get(name, 1))
    return gpus
