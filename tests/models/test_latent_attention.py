import pytest
from block_cases import SHAPES, TOKENS, saved, small_block, small_model

from autotune.errors import InputError
from autotune.models.blocks.latent_attention import LatentAttention
from autotune.models.blocks.mlp import Mlp


def test_it_takes_the_place_of_attention_and_keeps_its_windows():
    model = small_model(**SHAPES[LatentAttention], window_size=7, window_attn_skip_freq=2)
    assert {tuple(map(type, layer)) for layer in model.layers} == {(LatentAttention, Mlp)}
    assert [attention.window_size for attention, _ in model.layers] == [7, None, 7, None]


def test_parameters():
    norm, projection = 64, 8 * 8 * 64
    queries = 64 * 24 + 24 * 8 * (8 + 4)
    keys_and_values = 64 * (16 + 4) + 16 * 8 * (8 + 8)
    assert small_block(LatentAttention).parameter_count() == norm + projection + queries + keys_and_values


def test_it_saves_the_latent_and_every_head_of_its_keys():
    sizes = saved(small_block(LatentAttention))
    assert sizes["latent"] == 2 * TOKENS * (24 + 16)
    assert sizes["query"] == sizes["key"] == 2 * TOKENS * 8 * (8 + 4)
    assert sizes["value"] == sizes["context"] == 2 * TOKENS * 8 * 8


def test_scores_use_the_positional_part_and_values_do_not():
    assert small_block(LatentAttention).attention_flops(TOKENS) == 2 * 8 * (12 + 8) * TOKENS / 2


def test_query_groups_are_refused():
    with pytest.raises(InputError, match="no query groups"):
        small_block(LatentAttention, num_query_groups=2)
