"""Reads a Hugging Face config's rotary positions, in their old and new spellings."""

import math

from autotune.models.config_keys import ConfigKeys, Json

# Megatron's Llama 3 scaling takes only the factor. It has these values built in.
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4}
_LLAMA3_LENGTH = 8192
_LENGTH = "original_max_position_embeddings"


def read_rope(config: ConfigKeys, defaults: Json) -> tuple[Json, Json]:
    """Returns the model's fields, and those of its `Details`. `defaults` are the config class's."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if key == "rope_scaling" and config.get("rope_parameters") not in (None, config["rope_scaling"]):
        config.reject("rope_parameters")  # releases of transformers disagree on which of the two counts
    rope = config.section(key)
    if "full_attention" in rope:  # there are settings for each kind of layer, and Megatron has one for all
        rope.expect("sliding_attention", rope["full_attention"])
        rope = rope.section("full_attention")
    fields = {
        "rotary_base": rope.get("rope_theta", config.get("rope_theta", defaults["rope_theta"])),
        "rotary_percent": rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1.0)),
    }
    length = config.get(_LENGTH) or rope.get(_LENGTH) or config.get("max_position_embeddings")
    length = length or defaults["max_position_embeddings"]
    # Multimodal positions have three axes, which are all the same for text.
    rope.ignore(_LENGTH, "mrope_section", "mrope_interleaved")
    kind, is_latent = rope.first("rope_type", "type") or "default", "kv_lora_rank" in config

    details: Json = {}
    if kind == "yarn" and fields["rotary_percent"] == 1:  # Megatron's YaRN always rotates the whole head
        longest = config.get("max_position_embeddings", defaults["max_position_embeddings"])
        details = _yarn(rope, length, rope.get("factor") or longest / length, is_latent)
    elif kind == "llama3" and length == _LLAMA3_LENGTH and not is_latent:
        for name, value in _LLAMA3.items():
            rope.expect(name, value)
        details = {"rope_scaling_factor": rope["factor"]}
    elif kind == "linear" and not is_latent:
        details = {"seq_len_interpolation_factor": rope["factor"]}
    elif kind not in ("default", "mrope"):
        rope.reject("rope_type", "type", _LENGTH)
    if "yarn_beta_fast" in details and not is_latent:
        fields["position_embedding_type"] = "yarn"
    return fields, details


def _yarn(rope: ConfigKeys, length: int, factor: float, is_latent: bool) -> Json:
    mscale, all_dim = rope.get("mscale", 1.0), rope.get("mscale_all_dim", 0.0)
    rope.ignore("finetuned")  # only dynamic YaRN reads it
    if is_latent:
        rope.expect("truncate", True)
        rope.reject("attention_factor")
        # With only one of the two scales, DeepSeek's own code and transformers compute different things.
        if not (mscale and all_dim) and mscale != 1:
            rope.reject("mscale")
        if all_dim and "mscale" not in rope:
            rope.reject("mscale_all_dim")
    elif "attention_factor" in rope and factor > 1:
        # Megatron multiplies the rotations by 1 + 0.1 * mscale * ln(factor).
        mscale, all_dim = (rope["attention_factor"] - 1) / (0.1 * math.log(factor)), 0.0
    elif not (rope.get("mscale") and all_dim):  # transformers uses the two only together
        mscale, all_dim = 1.0, 0.0
    return {
        "yarn_rotary_scaling_factor": factor,
        "yarn_original_max_position_embeddings": length,
        "yarn_beta_fast": rope.get("beta_fast") or 32,
        "yarn_beta_slow": rope.get("beta_slow") or 1,
        "yarn_correction_range_round_to_int": rope.get("truncate", True),
        "yarn_mscale": mscale,
        "yarn_mscale_all_dim": all_dim,
    }
