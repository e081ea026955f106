"""Compares every kind of block with the layer that Megatron builds for it, alone and on meta tensors."""

import json
from pathlib import Path

import numpy as np
import pytest
from block_cases import FULL_SIZE, small_block
from support import needs_te_standin
from trial_runs import launch, request

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.models.block import MicroBatch
from autotune.models.blocks.registry import BLOCKS
from autotune.models.costs import Matmul, saved_bytes
from autotune.models.presets import preset

PROGRAM = [str(Path(__file__).parents[1] / "helpers/block_traces.py")]
SIZES = {
    "whole": (2048, Config()),
    "split": (1024, Config(tensor_model_parallel_size=2, sequence_parallel=True, micro_batch_size=2)),
}
OF_EXPERTS = {"moe_grouped_gemm": True, "moe_permute_fusion": True, "moe_token_dispatcher_type": "alltoall"}


def alone(kind):
    """Returns a preset cut down to one layer of this block, which Megatron builds as a hybrid."""
    name, changes = FULL_SIZE[kind]
    model = preset(name).model
    if model.moe:
        few = {"num_moe_experts": 32, "moe_router_num_groups": None, "moe_router_group_topk": None}
        changes = {"moe": model.moe.but(moe_layer_freq=1, **few) if kind.letter == "E" else None} | changes
    one_layer = {"num_layers": 1, "hybrid_layer_pattern": kind.letter, "mtp_num_layers": 0}
    return model.but(**one_layer | changes, vocab_size=256)


def case(kind, size):
    model, (seq_length, config) = alone(kind), SIZES[size]
    job = Job(model=model, gpus=2, seq_length=seq_length, global_batch_size=2)
    return job, config.but(**OF_EXPERTS) if model.moe else config


TRACED = [kind for kind in BLOCKS if kind in FULL_SIZE]


def test_a_block_is_left_out_only_if_megatron_has_no_layer_for_it():
    assert [kind for kind in BLOCKS if kind not in TRACED and not small_block(kind).custom_parts()] == []


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    root, software = tmp_path_factory.mktemp("blocks"), Software()
    requests = {
        f"{kind.__name__}-{size}": request(*case(kind, size), meta=True, software=software)
        for kind in TRACED
        for size in SIZES
    }
    process = launch(root, requests, PROGRAM)
    assert process.returncode == 0, process.stderr[-6000:]
    return {name: json.loads((root / name / "layer.json").read_text()) for name in requests}


@pytest.mark.extended
@needs_te_standin
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", TRACED, ids=lambda kind: kind.__name__)
def test_its_formulas_match_its_trace(traces, kind, size):
    job, config = case(kind, size)
    table = ConfigTable.of(job, Software(), [config])
    ((block,),), trace = job.model.layers, traces[f"{kind.__name__}-{size}"]
    batch = MicroBatch(table, table.kernel_groups[0][0])
    assert type(block) is kind
    assert np.sum(sum(weight.size for weight in block.parameters(batch.sharding))) == trace["parameters"]

    tensors = block.saved_tensors(batch)
    listed = f"{[(t.name, int(np.sum(t.size))) for t in tensors]} against {trace['saved']}"
    traced_bytes = sum(size for size, *_ in trace["saved"])
    assert np.sum(saved_bytes(tensors)) == pytest.approx(traced_bytes, rel=0.02), listed

    products = [op for op in block.forward(batch) if isinstance(op, Matmul)]
    flops = sum(2 * op.m * op.n * op.k * op.batch for op in products)
    assert np.sum(flops) == pytest.approx(trace["flops"], rel=0.01)
