from block_cases import HIDDEN, TOKENS, saved, small_block

from autotune.models.blocks.mlp import Mlp

GPT = {"gated_linear_unit": False, "add_bias_linear": True, "normalization": "LayerNorm"}


def test_parameters():
    assert small_block(Mlp).parameter_count() == 64 + 3 * 64 * 160
    assert small_block(Mlp, **GPT).parameter_count() == 2 * 64 + 2 * 64 * 160 + 160 + 64


def test_its_width_defaults_to_four_times_the_hidden_size():
    assert small_block(Mlp, ffn_hidden_size=None).ffn_hidden_size == 4 * HIDDEN


def test_saved_bytes():
    assert saved(small_block(Mlp, hidden_dropout=0.1)) == {
        "norm input": 2 * TOKENS * HIDDEN,
        "norm statistics": 2 * 4 * TOKENS,
        "norm output": 2 * TOKENS * HIDDEN,
        "dropout mask": TOKENS * HIDDEN,
        "fc1 output": 2 * TOKENS * 2 * 160,
        "activation": 2 * TOKENS * 160,
    }


def test_sequence_parallelism_splits_what_tensor_parallelism_does_not():
    block = small_block(Mlp)
    whole, split = saved(block), saved(block, tensor_model_parallel_size=2)
    assert (split["activation"], split["norm input"]) == (whole["activation"] / 2, whole["norm input"])
    halved = {name: size / 2 for name, size in whole.items()}
    assert saved(block, tensor_model_parallel_size=2, sequence_parallel=True) == halved
