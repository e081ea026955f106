"""Makes what a fine-tuning script needs, with no download: a tiny Hugging Face Qwen3 and short samples."""

import json
import random

import numpy as np

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(252))]
QWEN3 = {
    **{"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "torch_dtype": "bfloat16"},
    **{"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": len(WORDS)},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 128},
    **{"rope_theta": 1_000_000, "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "hidden_act": "silu"},
}
_LAYER = {
    **{f"self_attn.{name}_proj": (rows, 64) for name, rows in zip("qkvo", (64, 32, 32, 64), strict=True)},
    **{"mlp.gate_proj": (128, 64), "mlp.up_proj": (128, 64), "mlp.down_proj": (64, 128)},
    **{"self_attn.q_norm": (16,), "self_attn.k_norm": (16,)},
    **{"input_layernorm": (64,), "post_attention_layernorm": (64,)},
}


def write_model(folder):
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(QWEN3))
    splitter = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token="<unk>"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    splitter.save(str(folder / "tokenizer.json"))
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), WORDS, strict=False))
    tokenizer = special | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))

    shapes = {f"model.layers.{layer}.{name}": shape for layer in (0, 1) for name, shape in _LAYER.items()}
    shapes |= {"model.embed_tokens": (256, 64), "lm_head": (256, 64), "model.norm": (64,)}
    draw = np.random.default_rng(0)
    weights = {
        f"{name}.weight": np.float32(draw.normal(len(shape) == 1, 0.02, shape))
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def write_samples(file, words=(3, 10)):
    """Each sample has a question and an answer, of about `words` words each."""
    draw = random.Random(0)
    texts = (" ".join(draw.choices(WORDS[4:], k=draw.randint(*words))) for _ in range(200))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps({"input": text, "output": text}) + "\n" for text in texts))
