"""A Hugging Face config that remembers which of its keys were read, so that none is dropped unnoticed."""

import json
from typing import Any

from autotune.redaction import REDACTED, is_secret_flag, redact_argument

Json = dict[str, Any]

# These keys are known to have no effect on pretraining. Every other key is read, or named in a refusal.
IRRELEVANT = {
    # The file itself, and how the published weights are stored and loaded. Precision belongs to the job.
    *("model_type", "transformers_version", "_name_or_path", "name_or_path", "_commit_hash", "dtype"),
    *("torch_dtype", "quantization_config", "transformers.js_config", "is_llama_config", "use_bfloat16"),
    *("unsloth_version", "unsloth_fixed", "pretraining_tp", "ep_size", "_num_labels", "tf_legacy_loss"),
    # Which kernels run, and what a forward pass returns.
    *("_attn_implementation", "attn_implementation", "_attn_implementation_autoset", "torchscript"),
    *("_flash_attn_2_enabled", "gradient_checkpointing", "chunk_size_feed_forward", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_past", "output_router_logits", "use_cache"),
    "cache_implementation",
    # The tokenizer.
    *("bos_token_id", "eos_token_id", "pad_token_id", "mask_token_id", "sep_token_id", "unk_token_id"),
    *("cls_token_id", "decoder_start_token_id", "tokenizer_class", "vocab_list", "prefix"),
    # Heads for other tasks.
    *("id2label", "label2id", "num_labels", "problem_type", "finetuning_task", "classifier_dropout"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    *("summary_first_dropout", "task_specific_params", "esmfold_config", "directionality", "pooler_type"),
    *("pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_size_per_head"),
    # Generation.
    *("max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups", "top_k"),
    *("top_p", "temperature", "typical_p", "diversity_penalty", "repetition_penalty", "length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "num_return_sequences"),
    *("output_scores", "return_dict_in_generate", "forced_bos_token_id", "forced_eos_token_id"),
    *("remove_invalid_values", "exponential_decay_length_penalty", "suppress_tokens"),
    "begin_suppress_tokens",
}


def _shown(key: str, value: Any) -> str:
    """Returns a value as text that is safe to store. Some tools save a token in the config, even nested."""
    if is_secret_flag("--" + str(key).replace("_", "-")):
        return REDACTED
    return "{...}" if isinstance(value, dict) else redact_argument(json.dumps(value, default=str))


class ConfigKeys:
    """A key whose value is null counts as absent."""

    def __init__(self, values: Json, prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix = prefix
        self._read: set[str] = set()
        self._rejected: set[str] = set()
        self._sections: list[ConfigKeys] = []

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self._values[key]

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def first(self, *keys: str) -> Any:
        """Reads one setting that has several spellings. A spelling that disagrees is rejected."""
        value = next((self._values[key] for key in keys if key in self), None)
        for key in keys:
            if self.get(key, value) != value:
                self.reject(key)
        return value

    def section(self, key: str) -> "ConfigKeys":
        """Returns a nested mapping, whose keys are tracked in the same way."""
        self._sections.append(ConfigKeys(self.get(key, {}), f"{self._prefix}{key}."))
        return self._sections[-1]

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def expect(self, key: str, *allowed: Any) -> None:
        """Accepts the key only with one of the values that describe what Megatron builds anyway."""
        value = self.get(key)
        if key in self and (value.lower() if isinstance(value, str) else value) not in allowed:
            self.reject(key)

    def reject(self, *keys: str) -> None:
        self._rejected.update(keys)

    def unexpressed(self) -> list[str]:
        """Returns each key that was rejected or never read, with the start of its value."""
        known = (self._read | (set() if self._prefix else IRRELEVANT)) - self._rejected
        own = [
            f"{self._prefix}{key:.60}={_shown(key, value):.40}"
            for key, value in self._values.items()
            if key not in known
        ]
        return own + [entry for section in self._sections for entry in section.unexpressed()]
