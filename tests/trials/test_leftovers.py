"""Tests what one trial leaves in its processes, and what one step length teaches Megatron about the next."""

import pytest
from support import needs_te_standin, tiny_job, tiny_moe_job
from trial_runs import peak, request, run_trials

from autotune.job.loading import load_model, make_job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.models.presets import LLAMA
from autotune.records.result import Budget
from autotune.records.study import Setup
from autotune.study.trial_spec import TrialSpec, can_stay, request_for
from autotune.trainers.builtin import settings as builtin_settings

JOB = make_job(load_model("mixtral-8x7b"), 8, global_batch_size=512)
SETUP = Setup(job=JOB, backend="cuda", software=Software(), budget=Budget(memory_gib=72))
EXPERTS = Config(moe_token_dispatcher_type="alltoall", moe_grouped_gemm=True, micro_batch_size=2)


def offloading(*modules):
    return EXPERTS.but(fine_grained_activation_offloading=True, offload_modules=modules)


@pytest.mark.parametrize("role", ["search", "repeat"])
def test_every_step_of_an_offloading_trial_has_the_same_length(role):
    def lengths(config):
        asked = request_for(SETUP, TrialSpec(config, role))
        return {*asked.warmup_steps, *asked.timed_steps}

    assert lengths(offloading("moe_act")) == {32}
    assert len(lengths(EXPERTS)) == 2


@pytest.mark.parametrize(
    ("knobs", "stays"),
    [({}, True), ({"moe_token_dispatcher_type": "flex"}, False), ({"cuda_graph_impl": "local"}, False)],
)
def test_processes_that_keep_buffers_or_graphs_are_not_reused(knobs, stays):
    config = EXPERTS.but(expert_model_parallel_size=8, **knobs)
    assert can_stay(request_for(SETUP, TrialSpec(config, "search")), SETUP) == stays


@pytest.mark.megatron
@pytest.mark.slow
@pytest.mark.extended
@needs_te_standin
def test_a_trial_measures_the_same_after_other_trials_as_before_them(tmp_path, monkeypatch):
    # Megatron offloads no tensor under 2^20 elements, which would take a CPU far longer.
    usual, small = builtin_settings._transformer, {"min_offloaded_tensor_size": 2**10}
    monkeypatch.setattr(builtin_settings, "_transformer", lambda *given: usual(*given) | small)
    monkeypatch.setenv("NVTE_CPU_OFFLOAD_V1", "1")
    moe = tiny_moe_job(gpus=1, seq_length=32, num_layers=3, global_batch_size=4, mtp_num_layers=0)
    fp8 = tiny_job(**LLAMA, gpus=1, num_layers=2, seq_length=32, global_batch_size=4)
    cases = {
        "offload": (moe, offloading("expert_fc1", "moe_act")),
        "other offload": (moe, offloading("attn_norm")),
        "fp8": (fp8.but(precision="fp8", fp8_recipe="delayed"), Config()),
    }
    cases |= {f"{name} again": case for name, case in cases.items()}
    settings = {"software": Software(device="cpu"), "steps": 2, "measure_memory": True}
    runs = run_trials(tmp_path, {name: request(*case, **settings) for name, case in cases.items()})
    offloaded = {name: reports[0].peak_offloaded_bytes for name, reports in runs.items()}
    assert offloaded["offload again"] == offloaded["offload"] > offloaded["other offload"] > 0
    assert peak(runs["fp8 again"]) == peak(runs["fp8"])
