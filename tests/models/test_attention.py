import pytest
from block_cases import HIDDEN, TOKENS, saved, small_block, small_model

from autotune.errors import InputError
from autotune.models.blocks.attention import Attention


def test_parameters():
    norm, projection, qkv = 64, 64 * 64, 64 * (64 + 2 * 32)
    assert small_block(Attention).parameter_count() == norm + projection + qkv
    extras = small_block(Attention, add_qkv_bias=True, qk_layernorm=True, softmax_type="learnable")
    assert extras.parameter_count() == norm + projection + qkv + 128 + 2 * 8 + 8


def test_fused_attention_saves_no_scores():
    hidden = 2 * TOKENS * HIDDEN
    assert saved(small_block(Attention)) == {
        **dict.fromkeys(("norm input", "norm output", "query", "context"), hidden),
        **dict.fromkeys(("key", "value"), hidden / 2),
        "norm statistics": 2 * 4 * TOKENS,
        "softmax statistics": 4 * 8 * TOKENS,
    }


def test_unfused_attention_saves_a_score_for_each_pair_of_tokens():
    assert saved(small_block(Attention), attention_backend="unfused")["probabilities"] == 2 * 8 * TOKENS**2


def test_a_window_limits_the_keys_that_a_query_attends_to():
    per_key = 4 * HIDDEN
    assert small_block(Attention, window_size=None).attention_flops(TOKENS) == per_key * 64
    # The first 32 queries have 16 keys on average, and the other 96 have 32.
    assert small_block(Attention).attention_flops(TOKENS) == per_key * (32 * 16 + 96 * 32) / 128


@pytest.mark.parametrize(
    ("pattern", "windows"),
    [
        (None, [7, 7, 7, 7]),
        (1, [None, None, None, None]),
        (3, [7, 7, None, 7]),
        ((0, 1, 1, 0), [None, 7, 7, None]),
    ],
)
def test_each_layer_has_its_own_window(pattern, windows):
    model = small_model(window_size=7, window_attn_skip_freq=pattern)
    assert [attention.window_size for attention, _ in model.layers] == windows
    assert (model.to_megatron()["window_size"], model.to_megatron()["window_attn_skip_freq"]) == (
        (7, 0),
        pattern,
    )


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"num_query_groups": 3}, "8 heads do not divide into 3 query groups"),
        ({"num_attention_heads": 7}, "not a multiple of the 7 attention heads"),
        ({"num_attention_heads": 0}, "num_attention_heads: Input should be greater than 0"),
        ({"window_size": 7, "window_attn_skip_freq": (1, 0)}, "has 2 entries for 4 layers"),
        ({"window_size": 7, "family": "bert"}, "needs a GPT-style model"),
    ],
)
def test_an_impossible_shape_is_refused(shape, message):
    with pytest.raises(InputError, match=message):
        small_model(**shape)
