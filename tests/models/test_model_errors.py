import pytest
from support import tiny_job, tiny_moe_job

from autotune.errors import InputError


@pytest.mark.parametrize("key", ["num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size"])
def test_true_is_not_read_as_a_size_of_one(key):
    with pytest.raises(InputError, match=f"{key}: must be a number, not true"):
        tiny_job(**{key: True})


def test_an_error_inside_a_block_s_section_names_that_section():
    with pytest.raises(InputError, match="moe: moe_ffn_hidden_size: is missing"):
        tiny_moe_job(moe={"num_moe_experts": 8})


def test_a_model_s_repr_does_not_grow_with_its_layers():
    assert len(repr(tiny_job(num_layers=10).model)) == len(repr(tiny_job(num_layers=99).model))
