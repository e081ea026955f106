"""Reads a model from a Hugging Face `config.json`. No remote code is ever fetched or run."""

import logging
import re
from pathlib import Path

from autotune.errors import OWN_SCRIPT, InputError
from autotune.files import read_mapping
from autotune.models.architectures import READERS
from autotune.models.class_defaults import with_defaults
from autotune.models.config_keys import ConfigKeys, Json
from autotune.models.first_reading import first_reading
from autotune.models.model import Model
from autotune.models.presets import Preset

_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
# The keys that turn on a feature which no reader models.
_UNMODELLED_KEYS = {
    **dict.fromkeys(("vision_config", "audio_config"), "a multimodal model"),
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention"), "an encoder and a decoder"),
    **dict.fromkeys(("hybrid_override_pattern", "mamba_d_state", "linear_num_key_heads"), "a hybrid model"),
    "peft_type": "LoRA",
    "is_folding_model": "a folding model",
}
# Matches the classes that have either no head or the head that pretraining uses.
_PRETRAINED = re.compile(r"(ForCausalLM|ForMaskedLM|ForPreTraining|Model)$")
# A config's maximum position is a limit, and not the length that the model was trained at.
_USUAL_SEQ_LENGTH = {"esm2": 1024, "bert": 512, "gpt": 2048, "llama": 4096}
_USUAL_BATCH = {"esm2": 2048, "bert": 256, "gpt": 512, "llama": 1024}


def download_config(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    disable_progress_bars()
    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except Exception as error:  # the hub's errors share no base class across its releases
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"'{hub_id}' is no local path, and its config.json could not be fetched from the Hugging Face "
            f"hub: {cause}\nCheck the id, set HF_TOKEN for a gated model, or pass the file itself."
        ) from None


def read_hf_config(path: Path, name: str) -> Preset:
    written = {str(key).lower(): value for key, value in read_mapping(path).items()}
    config = {key: value for key, value in written.items() if value is not None}
    kind = str(config.get("model_type", "")).lower()
    _refuse_unmodelled(config, kind, name)
    try:
        model = Model.parse(_fields(ConfigKeys(with_defaults(written, kind)), kind) | {"name": name}, path)
        model = model.but(details=model.details.but(first_read=first_reading(config, kind, model)))
    except KeyError as missing:
        raise InputError(f"{path} has no {missing}, which a '{kind}' model needs.") from None
    except (TypeError, ArithmeticError, AttributeError) as error:
        raise InputError(f"{path} has a value of the wrong kind for a '{kind}' model: {error}.") from None
    for key in _EXPERT_KEYS:
        if config.get(key) not in (None, 0, 1) and model.moe is None:
            raise InputError(f"{name} sets {key}, but a '{kind}' model has no experts. {OWN_SCRIPT}")
    if config.get("kv_lora_rank") and model.mla is None:
        raise InputError(
            f"{name} sets kv_lora_rank, but a '{kind}' model has no latent attention. {OWN_SCRIPT}"
        )
    # Mistral and Qwen were trained at the length of their window.
    window_size = model.model_dump()["window_size"]
    window = window_size + 1 if window_size and kind in ("mistral", "qwen2", "qwen3") else None
    limits = (_USUAL_SEQ_LENGTH[model.family], model.max_position_embeddings, window)
    return Preset(model, min(n for n in limits if n), _USUAL_BATCH[model.family])


def _fields(config: ConfigKeys, kind: str) -> Json:
    fields = READERS[kind](config)
    for key in _UNMODELLED_KEYS:
        config.expect(key, False)
    config.expect("tie_encoder_decoder", False)
    config.expect("pruned_heads", {})
    if fields["family"] not in ("esm2", "bert"):
        config.ignore("is_decoder")  # these classes are always causal
    if not all(map(_PRETRAINED.search, config.get("architectures", ()))):
        config.reject("architectures")
    details = fields.get("details", {}) | {"init_method_std": config.get("initializer_range", 0.02)}
    details["unexpressed"] = (*details.get("unexpressed", ()), *config.unexpressed())
    return fields | {"details": details}


def _refuse_unmodelled(config: Json, kind: str, name: str) -> None:
    for key, what in _UNMODELLED_KEYS.items():
        if config.get(key):
            raise InputError(f"{name} ('{kind}') sets {key}: {what} is not modelled. {OWN_SCRIPT}")
    if config.get("auto_map") and kind in ("esm", "bert", "gpt2", "llama"):
        raise InputError(
            f"{name} has code of its own (auto_map), so it may be no plain '{kind}'. {OWN_SCRIPT}"
        )
    if kind not in READERS:
        found = f"the architecture '{kind}'" if kind else "no model_type"
        raise InputError(f"{name} has {found}. These are modelled: {', '.join(READERS)}. {OWN_SCRIPT}")
