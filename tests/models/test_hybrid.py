"""Hybrids' patterns of layers, their split over a pipeline, and their proxies."""

from itertools import combinations, pairwise, product

import pytest
from hybrid_cases import LATENT_EXPERTS, MIXERS, SPARSE
from support import tiny_job

from autotune.errors import InputError
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.balance import balanced_sizes
from autotune.knobs.config import Config
from autotune.knobs.split import balanced_layout, hybrid_pattern
from autotune.knobs.table import ConfigTable
from autotune.models.hybrid import HybridPattern, pattern_of_ratios
from autotune.models.presets import preset
from autotune.predictor.predict import predict_config, predict_table
from autotune.projection.proxy import _deepest
from autotune.space.rules import violations

EXPERTS = {"moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}


def names(layers):
    return [type(block).__name__ for layer in layers for block in layer]


def test_each_letter_is_a_layer_of_one_block():
    assert names(tiny_job(**MIXERS).model.layers) == ["Mamba", "Attention", "GatedDeltaNet", "Mlp"]
    assert names(tiny_job(**LATENT_EXPERTS).model.mtp_layers) == ["Attention", "LatentExperts"]


def test_a_repeated_prediction_layer_has_its_weights_once():
    job, config = tiny_job(**LATENT_EXPERTS), Config(**EXPERTS)
    own = job.but(model=job.model.but(mtp_use_repeated_layer=False))
    assert own.model.mtp_parameters == 2 * job.model.mtp_parameters
    shared, apart = (predict_config(one, config, Software()).memory_gib["weights"] for one in (job, own))
    assert (apart - shared) * 2**30 == pytest.approx(2 * job.model.mtp_parameters, rel=0.02)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hybrid_layer_pattern": "M*G"}, "3 letters for 4 layers"),
        ({"hybrid_layer_pattern": "M*GX"}, "the layer 'X'"),
        ({"hybrid_layer_pattern": "M*GE"}, "needs moe settings"),
        ({"hybrid_layer_pattern": None}, "or a hybrid_layer_pattern"),
        ({"mtp_num_layers": 1}, "layers of its own"),
        ({"dsa": SPARSE["dsa"]}, "also needs mla"),
    ],
)
def test_a_model_that_megatron_would_not_build_is_refused(changes, complaint):
    with pytest.raises(InputError, match=complaint):
        tiny_job(**MIXERS | changes)


def test_depths_of_prediction_must_be_alike():
    assert HybridPattern.parse("M-|*-/*E/*E") == (("M-", "*-"), "*E", 2)
    with pytest.raises(InputError, match="same layers"):
        HybridPattern.parse("M-/M/*")


@pytest.mark.megatron
def test_ratios_give_the_layers_that_megatron_picks():
    theirs = pytest.importorskip("megatron.core.models.hybrid.hybrid_layer_allocation").pattern_from_ratios
    for case in product((1, 7, 24, 56), (0, 0.08, 0.25, 0.5), (0, 0.3, 0.5)):
        assert pattern_of_ratios(*case) == theirs(*case), case


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_no_other_cut_has_a_faster_slowest_stage(stages):
    model = preset("nemotron-3-nano").model.with_layers(range(20))
    flops = [sum(block.forward_flops(8192) for block in layer) for layer in model.layers]
    flops[-1] += model.head.forward_flops(8192)

    def slowest(cuts):
        return max(sum(flops[start:end]) for start, end in pairwise((0, *cuts, 20)))

    sizes = balanced_sizes(model, 8192, stages, 1)
    best = min(map(slowest, combinations(range(1, 20), stages - 1)))
    assert slowest([sum(sizes[:n]) for n in range(1, stages)]) == pytest.approx(best)


def test_the_bars_follow_the_layout():
    model, stages = tiny_job(**LATENT_EXPERTS).model, Config(pipeline_model_parallel_size=2)
    assert hybrid_pattern(model, stages) == "ME*E/*E/*E"
    assert hybrid_pattern(model, stages.but(pipeline_model_parallel_layout="Ettt|tmmL")) == "ME*|E/*E/*E"
    assert hybrid_pattern(model, stages.but(virtual_pipeline_model_parallel_size=2)) == "M|E|*|E/*E/*E"


def test_a_shared_indexer_stays_in_one_chunk():
    job, stages = tiny_job(**SPARSE), Config(pipeline_model_parallel_size=2)
    assert [layer[0].has_indexer for layer in job.model.layers] == [True, False, True, False]
    assert not violations(job, Software(device="cpu"), stages)
    (reason,) = violations(job, Software(device="cpu"), stages.but(pipeline_model_parallel_layout="Ettt|tL"))
    assert "indexer" in reason
    assert balanced_sizes(job.model, 64, 2, 1) == [2, 2]


def test_sparse_attentions_prediction_gets_a_layer_beside_it():
    """Without one, Megatron-LM builds plain latent attention for it, and then refuses that."""
    job = make_job("deepseek-v3.2", 1024)
    config = Config(pipeline_model_parallel_size=16, pipeline_model_parallel_layout="Et*5|(t*4|)*14mL")
    (reason,) = violations(job, Software(), config)
    assert "own model chunk" in reason
    assert balanced_layout(job.model, job.seq_length, 16, 2).endswith("tmL")


@pytest.mark.parametrize("name", ["nemotron-h-8b", "nemotron-3-super", "qwen3-next-80b-a3b"])
@pytest.mark.parametrize(("stages", "chunks"), [(4, 1), (8, 1), (4, 2)])
def test_the_stages_that_a_search_prices_hold_the_worst(name, stages, chunks):
    job = make_job(name, 64)
    layout = balanced_layout(job.model, job.seq_length, stages, chunks)
    config = Config(pipeline_model_parallel_size=stages, pipeline_model_parallel_layout=layout)
    config = config.but(**EXPERTS, expert_model_parallel_size=8) if job.model.moe else config
    whole, few = (
        predict_config(job, config, Software()),
        predict_table(ConfigTable.of(job, Software(), [config])),
    )
    assert few.step_time_s[0] == pytest.approx(whole.step_time_s, rel=0.02)
    assert few.peak_memory_gib[0] == pytest.approx(whole.peak_memory_gib, rel=0.02)


@pytest.mark.parametrize("name", ["nemotron-h-56b", "nemotron-3-super", "qwen3-next-80b-a3b"])
def test_a_proxy_keeps_every_kind_of_layer(name):
    job = make_job(name, 512)
    config = Config(tensor_model_parallel_size=2, sequence_parallel=True, pipeline_model_parallel_size=2)
    config = config.but(**EXPERTS, expert_model_parallel_size=64) if job.model.moe else config
    proxy = _deepest(job, Software(), config, 2, None, True)
    assert proxy.job.model.num_layers < job.model.num_layers
    assert set(names(proxy.job.model.layers)) == set(names(job.model.layers))
    assert not violations(proxy.job, Software(), proxy.config)
