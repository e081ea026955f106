"""A few of the cases of benchmarks/megatron_memory.py, run on real Megatron-Core."""

import sys

import pytest
from megatron_memory import case, compare, modern_case
from support import needs_te_standin

from autotune.job.software import Software


def check(folder, cases, meta, tolerance, **settings):
    comparisons = compare(folder, cases, meta, **settings)
    assert len(comparisons) >= len(cases)
    assert {one.name: one.error for one in comparisons if abs(one.error) > tolerance} == {}


@pytest.mark.slow
def test_full_size_models_on_meta_tensors(tmp_path):
    cases = [
        case("esm2-15b", "mbs=4 bf16 block=24"),
        case("esm2-15b", "tp=2 pp=4 mbs=8 sp uniform=2"),
        case("llama3-8b", "tp=2 selective=mlp"),
        case("llama3-8b", "pp=4 bf16 block=4"),
    ]
    check(tmp_path, cases, meta=True, tolerance=0.02)


@pytest.mark.megatron
def test_small_models_on_cpu_ranks(tmp_path):
    chosen = [
        ("esm2-8m", "mbs=1"),
        ("esm2-8m", "bf16 replicated"),
        ("esm2-8m", "pp=2 vpp=2 mbs=2"),
        ("llama3-1b", "tp=2 mbs=4 sp block=1"),
        ("gpt2", "mbs=2 selective=core_attn"),
    ]
    check(tmp_path, [case(*one, small=True) for one in chosen], meta=False, tolerance=0.05)


@pytest.mark.megatron
@pytest.mark.skipif(sys.version_info < (3, 12), reason="batched Muon needs Python 3.12")
def test_muon_on_meta_tensors(tmp_path):
    pytest.importorskip("emerging_optimizers")
    check(
        tmp_path,
        [case("llama3-8b", "tp=2 batch=2 bf16 uniform=1", optimizer="muon")],
        meta=True,
        tolerance=0.02,
    )


@pytest.mark.extended
@needs_te_standin
def test_muon_deals_dense_layers_and_shared_experts_in_one_buffer(tmp_path):
    pytest.importorskip("emerging_optimizers")
    job, config = modern_case("deepseek-v3", 32, "ep=8 alltoall grouped uniform=1 overlap", layers=3)
    model = job.model.but(mtp_num_layers=0, moe=job.model.moe.but(num_moe_experts=32))
    job = job.but(optimizer="muon", model=model)
    check(tmp_path, [(job, config)], meta=True, tolerance=0.02, software=Software())
