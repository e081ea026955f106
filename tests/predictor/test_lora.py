"""Checks what frozen weights and adapters cost. `benchmarks/bridge_lora.py` compares them at full size."""

import pytest
from support import tiny_job, tiny_moe_job

import autotune
from autotune.cli.train import least_state_gib
from autotune.job.loading import make_job
from autotune.job.lora import Lora, linear_modules, make_lora
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.models.costs import MATMUL
from autotune.predictor.predict import predict_config
from autotune.records.protocol import TrialRequest
from autotune.space.rules import violations
from autotune.study.checkpoint import checkpoint_gib
from autotune.trainers.rank_plan import rank_plan
from autotune.units import GIB


def with_lora(job, rank=32, targets=None):
    return job.but(lora=make_lora(job.model, rank, targets))


def test_frozen_weights_need_no_room_for_a_checkpoint_or_an_optimizer():
    job = with_lora(make_job("llama3-8b", 8))
    request = TrialRequest(job=job, config=Config(), software=Software(), warmup_steps=(), timed_steps=(1,))
    assert rank_plan(request).parameters == job.trainable_parameters < job.model.parameters / 100
    assert least_state_gib(job) == pytest.approx(16.0, abs=0.1)
    assert least_state_gib(job.but(lora=None)) == pytest.approx(119.7, abs=0.1)


def test_the_adapters_are_counted():
    job = with_lora(make_job("llama3-8b", 8))
    sides = (4096 + 6144) + (4096 + 4096) + (4096 + 2 * 14336) + (14336 + 4096)
    assert job.trainable_parameters == 32 * 32 * sides
    assert checkpoint_gib(job) < 0.01 * checkpoint_gib(job.but(lora=None))

    experts = with_lora(make_job("qwen3-30b-a3b", 8), targets="linear_fc2")
    assert experts.trainable_parameters == 48 * 32 * (768 + 2048)
    own = experts.but(lora=experts.lora.but(share_expert_adapters=False))
    assert own.trainable_parameters == 128 * experts.trainable_parameters


def test_only_the_adapters_have_gradients_and_optimizer_state():
    job = with_lora(make_job("llama3-8b", 1, seq_length=4096))
    frozen, full = (predict_config(each, Config(), Software()) for each in (job, job.but(lora=None)))
    trained = job.trainable_parameters / GIB
    assert frozen.memory_gib["weights"] == pytest.approx(full.memory_gib["weights"] + 2 * trained)
    assert frozen.memory_gib["gradients"] == pytest.approx(4 * trained)
    assert frozen.memory_gib["optimizer state"] == pytest.approx(12 * trained)
    assert 2 / 3 < frozen.time_s[MATMUL] / full.time_s[MATMUL] < 0.8


def test_a_frozen_layer_keeps_its_input_only_for_an_adapter():
    def activations(targets):
        job = with_lora(make_job("llama3-8b", 1, seq_length=4096), 1, targets)
        return predict_config(job, Config(), Software()).memory_gib["activations"]

    inputs = 32 * 4096 * 2 * (14336 + 1) / GIB
    assert activations("linear_qkv,linear_fc2") - activations("linear_qkv") == pytest.approx(inputs)


@pytest.mark.parametrize("job", [tiny_job(), tiny_moe_job()])
def test_any_one_target_is_priced_even_if_a_stage_then_trains_nothing(job):
    layout = "Et|tttmL" if job.model.moe else None
    config = Config(pipeline_model_parallel_size=2, pipeline_model_parallel_layout=layout)
    for target in linear_modules(job.model):
        prediction = predict_config(with_lora(job, 8, target), config, Software())
        assert 0 < prediction.step_time_s < 10
        assert 0 < prediction.peak_memory_gib < 10


def test_llama_70b_with_lora_fits_one_node():
    fix = {"tensor_model_parallel_size": 8, "sequence_parallel": True}
    answer = autotune.predict("llama3-70b", 8, lora_rank=16, seq_length=4096, fix=fix)
    assert answer["fits"]
    assert answer["trainable_parameters"] < 0.01 * answer["parameters"]


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"tensor_model_parallel_size": 8}, "LoRA's rank"),
        ({"use_megatron_fsdp": True}, "cannot predict LoRA"),
        ({"pipeline_model_parallel_size": 2, "defer_embedding_wgrad_compute": True}, "frozen output layer"),
    ],
)
def test_lora_rules_out_some_knobs(knobs, reason):
    job, config = make_job("llama3-8b", 8), Config(**knobs)
    assert not violations(job, Software(), config)
    assert reason in " ".join(violations(job.but(lora=Lora(rank=4)), Software(), config))
