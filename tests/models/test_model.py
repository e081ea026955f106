"""A model's layers: how they are stored, how they fall on pipeline stages, and which ones a proxy keeps."""

import copy
import pickle
from collections import Counter

import numpy as np
import pytest
from block_cases import SHAPES, small_model

from autotune.errors import InputError
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.models.blocks.experts import Experts
from autotune.models.model import Model
from autotune.models.presets import PRESETS, preset
from autotune.predictor.predict import predict_config, predict_table
from autotune.projection.proxy import proxy_of, shape_changes
from autotune.records.result import Budget
from autotune.records.study import Setup


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_survives_storing_and_megatron_s_spelling(name):
    model = preset(name).model
    assert Model.model_validate_json(model.model_dump_json()) == model
    unspelled = {"name", "family", "norm_placement", "norm_weights", "qk_layernorm_across_heads"}
    details = model.details.model_dump(include={"token_dropout", "unexpressed", "text_only"})
    assert (
        Model.from_megatron(model.to_megatron(), **model.model_dump(include=unspelled), details=details)
        == model
    )


@pytest.mark.parametrize(
    "written",
    [
        {"window_size": 7, "window_attn_skip_freq": 2},
        {"window_size": 7, "window_attn_skip_freq": (1, 0, 1, 0)},
        {"window_size": 7, "window_attn_skip_freq": (0, 0, 0, 0)},
        {
            "ffn_hidden_size": 72,
            "moe": {"num_moe_experts": 2, "moe_ffn_hidden_size": 8, "moe_layer_freq": (1,) * 4},
        },
    ],
)
def test_values_are_written_as_they_were_read_since_they_name_the_folder(written):
    assert small_model(**written).model_dump(include=set(written), exclude_defaults=True) == written


def test_every_stored_key_is_an_attribute():
    model = copy.deepcopy(pickle.loads(pickle.dumps(preset("gpt-oss-20b").model)))
    assert (model.num_attention_heads, model.window_size, model.ffn_hidden_size) == (64, 127, 2880)
    assert (model.moe.num_moe_experts, model.mla) == (32, None)
    assert not hasattr(model, "num_heads")


def test_an_unknown_key_or_activation_is_refused():
    with pytest.raises(InputError, match="num_attention_heads"):
        small_model(num_atention_heads=4)
    with pytest.raises(InputError, match="silu is modelled only in a gated MLP"):
        Model.from_megatron(
            small_model().to_megatron() | {"gated_linear_unit": False}, name="m", family="gpt"
        )


def test_the_order_of_windows_decides_how_much_the_stages_differ():
    job, config = make_job("mistral-7b", 4, seq_length=65536), Config(pipeline_model_parallel_size=4)

    def predicted(*windowed_stages):
        pattern = [int(number // 8 in windowed_stages) for number in range(32)] if windowed_stages else 2
        own = job.but(model=job.model.but(window_attn_skip_freq=pattern))
        prediction = predict_config(own, config, Software())
        searched = predict_table(ConfigTable.of(own, Software(), [config]))
        assert searched.step_time_s[0] == pytest.approx(prediction.step_time_s)
        return prediction

    # Each has 16 layers with a window. A stage with none of them sets the pace.
    alternating, all_full = predicted(), predicted(-1)
    for uneven in (predicted(0, 1), predicted(1, 3)):
        assert uneven.time_s["attention"] == pytest.approx(alternating.time_s["attention"])
        assert 0.95 * all_full.step_time_s < uneven.step_time_s < all_full.step_time_s
        assert uneven.step_time_s > 1.2 * alternating.step_time_s
        assert uneven.peak_memory_gib == pytest.approx(alternating.peak_memory_gib)


def test_the_search_sees_a_middle_stage_that_dense_layers_make_the_fullest():
    job = make_job("deepseek-v3", 512)
    config = Config(
        pipeline_model_parallel_size=32,
        pipeline_model_parallel_layout="Et|(tt|)*30mL",
        expert_model_parallel_size=16,
        micro_batch_size=8,
        recompute_granularity="selective",
        recompute_modules=("layernorm", "mla_up_proj", "moe"),
    )
    prediction = predict_config(job, config, Software())
    assert prediction.peak_stage == 1
    searched = predict_table(ConfigTable.of(job, Software(), [config]))
    assert searched.peak_memory_gib[0] == pytest.approx(prediction.peak_memory_gib)


def proxy_model(model, stages):
    job = make_job("llama3-8b", stages).but(model=model)
    setup = Setup(job=job, backend="cuda", software=Software(), budget=Budget(memory_gib=72), measure_on=1)
    return proxy_of(setup, Config(pipeline_model_parallel_size=stages)).job.model


@pytest.mark.parametrize("windows", [6, (1,) * 20 + (0,) * 4, (0,) * 4 + (1,) * 20])
def test_a_proxy_keeps_the_mix_of_layers(windows):
    model = small_model(**SHAPES[Experts], num_layers=24, window_size=7, window_attn_skip_freq=windows)
    proxy = proxy_model(model, 4)
    assert Counter(attention.window_size for attention, _ in proxy.layers) == {7: 5, None: 1}
    assert sum(proxy.moe in layer for layer in proxy.layers) == 3
    given = model.to_megatron() | shape_changes(model, proxy)
    assert Model.from_megatron(given, name=model.name, family=model.family) == proxy


def test_a_shallow_proxy_has_experts_even_if_few_layers_do():
    moe = SHAPES[Experts]["moe"] | {"moe_layer_freq": np.eye(8, dtype=int)[5].tolist()}
    proxy = proxy_model(small_model(num_layers=8, moe=moe), 8)
    assert [proxy.moe in layer for layer in proxy.layers] == [True]
