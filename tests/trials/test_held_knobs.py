"""A user's own settings on two real ranks: each is in force, trains alike and costs what is predicted."""

import pytest
from support import tiny_job
from trial_runs import assert_same_training, peak, request, run_trials

from autotune.job.software import plain_torch
from autotune.knobs.config import Config
from autotune.predictor.predict import predict_config
from autotune.space.rules import check_config
from autotune.units import GIB

pytestmark = [pytest.mark.megatron, pytest.mark.slow, pytest.mark.extended]

JOB = tiny_job(family="gpt", num_layers=5, seq_length=128, vocab_size=500)
PLAIN = Config(micro_batch_size=2)
LOCAL = PLAIN.but(transformer_impl="local")
PIPELINE = PLAIN.but(pipeline_model_parallel_size=2)
CONFIGS = {
    "plain": PLAIN,
    "local": LOCAL,
    "fp32 softmax": LOCAL.but(attention_softmax_in_fp32=True),
    "layer scaling": LOCAL.but(apply_query_key_layer_scaling=True),
    "mask": PLAIN.but(create_attention_mask_in_dataloader=True),
    "fused loss": PLAIN.but(cross_entropy_loss_fusion=True, bias_dropout_fusion=True),
    "per token": PLAIN.but(calculate_per_token_loss=True),
    "deterministic": PLAIN.but(deterministic_mode=True),
    "instances": PLAIN.but(num_distributed_optimizer_instances=2),
    "counted loss": PIPELINE.but(account_for_loss_in_pipeline_split=True),
    "own ends": PIPELINE.but(num_layers_in_first_pipeline_stage=1, num_layers_in_last_pipeline_stage=4),
    "groups": PIPELINE.but(
        micro_batch_size=1,
        account_for_loss_in_pipeline_split=True,
        virtual_pipeline_model_parallel_size=3,
        microbatch_group_size_per_vp_stage=4,
        overlap_p2p_comm_warmup_flush=True,
    ),
}
JOBS = {"fp16": JOB.but(precision="fp16"), "squared relu": JOB.but(model=JOB.model.but(squared_relu=True))}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = {name: (JOB, config) for name, config in CONFIGS.items()} | {
        n: (job, PLAIN) for n, job in JOBS.items()
    }
    for job, config in cases.values():
        check_config(job, plain_torch("cpu"), config)
    requests = {name: request(*case, steps=1, measure_memory=True) for name, case in cases.items()}
    return run_trials(tmp_path_factory.mktemp("held"), requests)


@pytest.mark.parametrize("name", [*list(CONFIGS)[1:], "fp16"])
def test_it_trains_as_the_plain_config_does(runs, name):
    assert_same_training(runs[name], runs["plain"])


def test_a_squared_relu_is_another_model(runs):
    assert runs["squared relu"][0].steps[1].loss != runs["plain"][0].steps[1].loss
    assert peak(runs["squared relu"]) == pytest.approx(peak(runs["plain"]), rel=0.1)


@pytest.mark.parametrize("name", ["local", "fp32 softmax", "instances", "counted loss", "own ends"])
def test_each_stage_has_the_predicted_peak(runs, name):
    predicted = predict_config(JOB, CONFIGS[name], plain_torch("cpu")).result().stage_allocated_gib
    for report in runs[name]:
        assert predicted[report.pipeline_stage] * GIB == pytest.approx(report.peak_allocated_bytes, rel=0.05)


def test_the_settings_that_take_memory_do(runs):
    assert peak(runs["plain"]) < peak(runs["local"]) < peak(runs["fp32 softmax"])
    assert peak(runs["instances"]) - peak(runs["plain"]) == pytest.approx(6 * JOB.model.parameters, rel=0.1)


def test_stages_can_be_placed_next_to_each_other(tmp_path):
    config = Config(pipeline_model_parallel_size=2, use_tp_pp_dp_mapping=True)
    requests = {"next": request(tiny_job(gpus=4), config, steps=1, meta=True, meta_rank=1)}
    assert run_trials(tmp_path, requests)["next"][0].pipeline_stage == 1
