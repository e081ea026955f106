"""The readers of hybrids, sparse attention and vision-language configs."""

import pytest
from model_cases import DEEPSEEK, SHAPE, job_of

from autotune.errors import InputError
from autotune.models.presets import preset

NEMOTRON = SHAPE | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*", "num_key_value_heads": 2}
QWEN3_5 = SHAPE | {"model_type": "qwen3_5_text", "linear_conv_kernel_dim": 4, "linear_key_head_dim": 32}
QWEN3_5 |= {"linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
GLM5 = DEEPSEEK | {"model_type": "glm_moe_dsa", "index_n_heads": 2, "index_head_dim": 128, "index_topk": 16}
LLAMA4 = SHAPE | {"model_type": "llama4_text", "intermediate_size_mlp": 1024, "num_local_experts": 4}
LLAMA4 |= {"num_experts_per_tok": 1, "attention_chunk_size": 32, "interleave_moe_layer_step": 2}


# The counts are those of transformers 5.27.1 for the published configs.
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("nemotron-h-56b", 56_324_350_464),
        ("nemotron-3-nano", 31_577_937_344),
        ("qwen3-next-80b-a3b", 79_674_391_296),
        ("qwen3.5-35b-a3b", 34_660_610_688),
        ("deepseek-v3.2", 671_877_929_216),
        ("glm-4.5-air", 106_852_245_504),
        ("glm-5", 743_911_199_232),
        ("minimax-m2", 228_689_748_992),
        ("llama4-scout", 107_769_861_120),
    ],
)
def test_a_preset_has_its_published_parameters(name, count):
    assert preset(name).model.parameters == count


@pytest.mark.parametrize(
    ("config", "blocks"),
    [
        (NEMOTRON, "Mamba Mlp Mamba Attention"),
        (
            NEMOTRON
            | {"hybrid_override_pattern": None, "layers_block_type": ["mlp", "attention"] + ["mamba"] * 2},
            "Mlp Attention Mamba Mamba",
        ),
        (QWEN3_5, "GatedDeltaNet Mlp " * 3 + "GatedAttention Mlp"),
        (
            QWEN3_5
            | {"layer_types": ["full_attention"] + ["linear_attention"] * 3, "attn_output_gate": False},
            "Attention Mlp" + " GatedDeltaNet Mlp" * 3,
        ),
        (GLM5, "SparseAttention Mlp" + " SparseAttention Experts" * 3),
        (LLAMA4, "ChunkedAttention Mlp ChunkedAttention Experts ChunkedAttention Mlp Attention Experts"),
    ],
)
def test_the_layers_are_those_of_the_config(tmp_path, config, blocks):
    model = job_of(tmp_path, config).model
    assert [type(block).__name__ for layer in model.layers for block in layer] == blocks.split()


def test_listed_indexers_become_a_period_and_an_offset(tmp_path):
    kinds = ["full", "full", "shared", "shared", "full", "shared"]
    model = job_of(tmp_path, GLM5 | {"num_hidden_layers": 6, "indexer_types": kinds}).model
    assert [layer[0].has_indexer for layer in model.layers] == [kind == "full" for kind in kinds]


def test_a_vision_language_config_is_its_language_model_and_says_so(tmp_path):
    whole = {"model_type": "qwen3_5", "vision_config": {"depth": 27}, "tie_word_embeddings": True}
    job = job_of(tmp_path, whole | {"text_config": QWEN3_5})
    text = job_of(tmp_path, QWEN3_5 | {"tie_word_embeddings": True})
    assert job.model.layers == text.model.layers and job.model.unexpressed is None
    assert "text only" in str(job) and "text only" not in str(text)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (NEMOTRON | {"hybrid_override_pattern": "M-M"}, "3 layers"),
        (NEMOTRON | {"hybrid_override_pattern": "M-MW"}, "the layer 'W'"),
        (NEMOTRON | {"mlp_hidden_act": "silu"}, "silu"),
        (QWEN3_5 | {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        (GLM5 | {"num_hidden_layers": 6, "index_topk_pattern": "FSFSSF"}, "evenly spaced"),
        (DEEPSEEK | {"index_topk": 16}, "has no sparse attention"),
        (SHAPE | {"model_type": "qwen3", "linear_num_key_heads": 2}, "has no hybrid layers"),
        (SHAPE | {"model_type": "gpt_neox"}, "side by side"),
        ({"model_type": "mistral3", "text_config": SHAPE | {"model_type": "other"}}, "architecture 'other'"),
    ],
)
def test_nothing_is_read_as_its_nearest_relative(tmp_path, config, complaint):
    with pytest.raises(InputError, match=complaint):
        job_of(tmp_path, config)
