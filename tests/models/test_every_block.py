"""Tests what must hold for every kind of block in the registry."""

import numpy as np
import pytest
from block_cases import SHAPES, TOKENS, micro_batch, small_block, small_job, small_model

from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.models.blocks.registry import BLOCKS
from autotune.models.costs import FusedAttention, Matmul, Sharding
from autotune.models.megatron import MEGATRON_SETTINGS
from autotune.models.model import Model
from autotune.space.rules import violations

pytestmark = pytest.mark.parametrize("kind", BLOCKS, ids=lambda kind: kind.__name__)
TYPES = {"flag": bool, "count": int, "number": float, "word": str, "counts": tuple, "pattern": int | tuple}


def test_it_is_stored_and_read_again(kind):
    model = small_model(**SHAPES[kind])
    assert model.blocks_of(kind)
    assert Model.model_validate_json(model.model_dump_json()) == model
    assert Model.parse(model.model_dump(exclude_defaults=True)) == model


def test_its_megatron_values_have_their_declared_types_and_give_the_same_model(kind):
    model = small_model(**SHAPES[kind])
    values = model.to_megatron()
    assert kind.megatron_settings().keys() <= values.keys()
    for name, value in values.items():
        assert value is None or isinstance(value, TYPES[MEGATRON_SETTINGS[name].kind]), name
    changed = {name: value for name, value in values.items() if value != MEGATRON_SETTINGS[name].default}
    assert Model.from_megatron(changed, name=model.name, family=model.family) == model


def test_its_operations_add_up_to_its_flops(kind):
    block, batch = small_block(kind), micro_batch()

    def products(operations):
        return sum(
            2 * op.m * op.n * op.k * op.batch * op.repeats for op in operations if isinstance(op, Matmul)
        )

    forward = block.forward(batch)
    attention = sum(
        4 * op.queries * op.keys * op.head_size for op in forward if isinstance(op, FusedAttention)
    )
    assert products(forward) + attention == pytest.approx(TOKENS * block.forward_flops(TOKENS))
    assert products(block.backward(batch)) == pytest.approx(2 * products(forward))


def test_its_tensors_name_only_the_modules_that_it_declares(kind):
    block = small_block(kind)
    batches = [micro_batch(), micro_batch(transformer_impl="local", attention_backend="unfused")]
    tensors = [t for batch in batches for t in block.saved_tensors(batch) + block.checkpoint_inputs(batch)]
    assert {tensor.offload for tensor in tensors} - {None} == set(kind.offload_modules)
    assert set(kind.recompute_modules) <= {module for tensor in tensors for module in tensor.modules}
    assert set(kind.recompute_modules) <= set(KNOBS["recompute_modules"].choices)


def test_a_rank_of_its_proxy_holds_what_a_real_rank_holds(kind):
    block, real, proxy = small_block(kind), Sharding(4, 4, 4), Sharding(2, 2, 1)

    def split_matrices(block, sharding):
        return [(m.name, m.outputs, m.inputs, m.copies) for m in block.matrices(sharding) if m.split]

    assert split_matrices(block.narrowed(real, proxy), proxy) == split_matrices(block, real)
    assert block.narrowed(real, real) == block


def test_its_rules_allow_a_tensor_size_only_if_the_shards_are_whole(kind):
    model = small_model(**SHAPES[kind], num_attention_heads=24, kv_channels=8)
    block, allowed = model.blocks_of(kind)[0], []
    for size in range(1, 9):
        config = Config(tensor_model_parallel_size=size, sequence_parallel=size > 1)
        table = micro_batch(**vars(config)).table
        broken = [rule.reason for rule in block.size_rules() if np.any(rule.broken(table))]
        if not broken:
            allowed.append(size)
            assert all(p.size % 1 == 0 for p in block.parameters(Sharding(size, 1, size))), size
        assert bool(broken) <= bool(violations(small_job(model, 840), Software(), config))
    assert 2 in allowed and 7 not in allowed
