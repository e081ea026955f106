"""Reads a model from a Hugging Face `config.json`. No remote code is ever fetched or run."""

import logging
import re
from pathlib import Path

from autotune.errors import OWN_SCRIPT, InputError
from autotune.files import read_mapping
from autotune.models.architectures import FIRST_READERS
from autotune.models.class_defaults import with_defaults
from autotune.models.config_keys import ConfigKeys, Json
from autotune.models.first_reading import first_reading
from autotune.models.model import Model
from autotune.models.presets import Preset
from autotune.models.readers import LANGUAGE_MODELS, READERS, REFUSED

_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
# The keys that turn on a feature which no reader models.
_UNMODELLED_KEYS = {
    **dict.fromkeys(("vision_config", "audio_config"), "a multimodal model"),
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention"), "an encoder and a decoder"),
    "mamba_d_state": "this kind of hybrid",
    "peft_type": "LoRA",
    "is_folding_model": "a folding model",
}
# The keys that ask for a block, each with the section in which a reader must then have put it.
_BLOCK_KEYS = {
    "kv_lora_rank": ("mla", "latent attention"),
    "hybrid_override_pattern": ("mamba", "hybrid layers"),
    "linear_num_key_heads": ("gdn", "hybrid layers"),
    "index_topk": ("dsa", "sparse attention"),
    "attention_chunk_size": ("chunked_attention", "chunked attention"),
    "moe_latent_size": ("latent_moe", "latent experts"),
}
# Matches the classes that have either no head or the head that pretraining uses.
_PRETRAINED = re.compile(r"(ForCausalLM|ForMaskedLM|ForPreTraining|Model)$")
# A config's maximum position is a limit, and not the length that the model was trained at.
_USUAL_SEQ_LENGTH = {"esm2": 1024, "bert": 512, "gpt": 2048, "llama": 4096}
_USUAL_BATCH = {"esm2": 2048, "bert": 256, "gpt": 512, "llama": 1024}
_USUAL_FOR_HYBRIDS = (8192, 768)
_OF_VISION = re.compile("^(vision|image|video)_|^architectures$")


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
    if text_only := str(written.get("model_type")).lower() in LANGUAGE_MODELS:
        written = _language_model(written)
    config = {key: value for key, value in written.items() if value is not None}
    kind = str(config.get("model_type", "")).lower()
    _refuse_unmodelled(config, kind, name)
    try:
        model = Model.parse(_fields(ConfigKeys(with_defaults(written, kind)), kind) | {"name": name}, path)
        first_read = first_reading(config, kind, model) if kind in FIRST_READERS and not text_only else ()
        model = model.but(details=model.details.but(first_read=first_read, text_only=text_only))
    except KeyError as missing:
        raise InputError(f"{path} has no {missing}, which a '{kind}' model needs.") from None
    except (TypeError, ArithmeticError, AttributeError) as error:
        raise InputError(f"{path} has a value of the wrong kind for a '{kind}' model: {error}.") from None
    for key in _EXPERT_KEYS:
        if config.get(key) not in (None, 0, 1) and model.moe is None and not model.hybrid:
            raise InputError(f"{name} sets {key}, but a '{kind}' model has no experts. {OWN_SCRIPT}")
    stored = model.model_dump()
    for key, (section, what) in _BLOCK_KEYS.items():
        if config.get(key) and stored[section] is None:
            raise InputError(f"{name} sets {key}, but a '{kind}' model has no {what}. {OWN_SCRIPT}")
    # Mistral and Qwen were trained at the length of their window.
    window_size = stored["window_size"]
    window = window_size + 1 if window_size and kind in ("mistral", "qwen2", "qwen3") else None
    usual = (_USUAL_SEQ_LENGTH[model.family], _USUAL_BATCH[model.family])
    length, batch = _USUAL_FOR_HYBRIDS if model.hybrid else usual
    return Preset(model, min(n for n in (length, model.max_position_embeddings, window) if n), batch)


def _language_model(written: Json) -> Json:
    """Returns the text part of a vision-language config. Qwen2-VL's older files have its keys at the top."""
    text = written.get("text_config")
    usual = {"model_type": LANGUAGE_MODELS[written["model_type"].lower()]}
    if not isinstance(text, dict):
        return {key: value for key, value in written.items() if not _OF_VISION.search(key)} | usual
    tied = {key: written[key] for key in ("tie_word_embeddings",) if key in written}
    return (
        usual | tied | {str(key).lower(): value for key, value in text.items() if not _OF_VISION.search(key)}
    )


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
    if kind in REFUSED:
        raise InputError(
            f"{name} is a '{kind}' model, and autotune cannot predict {REFUSED[kind]}. {OWN_SCRIPT}"
        )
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
