import pytest
from block_cases import HIDDEN, SHAPES, TOKENS, saved, small_block, small_model

from autotune.errors import InputError
from autotune.models.blocks.experts import Experts
from autotune.models.blocks.mlp import Mlp
from autotune.models.costs import Sharding
from autotune.models.model import Model

MOE = SHAPES[Experts]["moe"]


def test_parameters():
    norm, router, expert, shared = 64, 8 * 64, 3 * 64 * 32, 3 * 64 * 48
    block = small_block(Experts)
    assert block.parameter_count() == norm + router + 8 * expert + shared
    assert block.active_parameter_count() == norm + router + 2 * expert + shared


def test_it_saves_a_copy_of_each_token_for_each_chosen_expert():
    for ranks in (1, 4):
        sizes = saved(small_block(Experts), expert_model_parallel_size=ranks)
        assert sizes["routed input"] == 2 * (2 * TOKENS) * HIDDEN
        assert sizes["activation"] == 2 * (2 * TOKENS) * 32 + 2 * TOKENS * 48


@pytest.mark.parametrize(
    ("pattern", "kinds"),
    [(1, [Experts] * 4), (3, [Experts, Mlp, Mlp, Experts]), ((0, 0, 1, 0), [Mlp, Mlp, Experts, Mlp])],
)
def test_it_takes_the_place_of_the_mlp_in_its_layers(pattern, kinds):
    model = small_model(moe=MOE | {"moe_layer_freq": pattern})
    assert [type(feed_forward) for _, feed_forward in model.layers] == kinds


def test_a_proxy_keeps_enough_experts_for_a_token_to_choose_from():
    block = small_block(Experts, moe=MOE | {"moe_router_topk": 4})
    assert block.narrowed(Sharding(ep=8), Sharding(ep=2)).num_moe_experts == 4


def test_megatron_s_other_spellings():
    def read(**values):
        return Model.from_megatron(small_model().to_megatron() | values, name="small", family="llama")

    assert read(num_moe_experts=1) == read(moe_router_topk=4) == small_model()
    experts = read(num_moe_experts=4, moe_expert_capacity_factor=-1.0).moe
    assert (experts.moe_ffn_hidden_size, experts.moe_expert_capacity_factor) == (4 * HIDDEN, None)


@pytest.mark.parametrize(
    ("moe", "message"),
    [
        (MOE | {"moe_router_topk": 9}, "cannot choose 9 of 8 experts"),
        (MOE | {"moe_layer_freq": (0, 0, 0, 0)}, "leaves no layer with experts"),
        (MOE | {"moe_router_top": 1}, "moe_router_topk"),
        (8, "moe must be a mapping"),
    ],
)
def test_an_impossible_shape_is_refused(moe, message):
    with pytest.raises(InputError, match=message):
        small_model(moe=moe)
