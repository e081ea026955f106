"""The knobs of experts, fp8, FSDP and offload, on two real ranks with Transformer Engine's own layers."""

from itertools import pairwise

import pytest
from megatron_memory import compare, modern_case
from support import needs_te_standin, tiny_job, tiny_moe_job
from trial_runs import assert_same_training, peak, request, run_trials, trace

from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.models.presets import LLAMA
from autotune.predictor.predict import predict_config
from autotune.space.legal import first_outside
from autotune.space.rules import check_config
from autotune.space.space import load_space
from autotune.trainers.builtin import settings as builtin_settings
from autotune.units import GIB

pytestmark = [pytest.mark.megatron, pytest.mark.slow, pytest.mark.extended, needs_te_standin]
ON_CPU = Software(device="cpu")

DEEPSEEK = tiny_moe_job(seq_length=32, num_layers=2)
DENSE = tiny_job(**LLAMA, num_layers=4, seq_length=32, hidden_size=128, ffn_hidden_size=256, vocab_size=250)
FP8 = DENSE.but(precision="fp8", fp8_recipe="delayed")

LOOPED = Config(micro_batch_size=2, moe_token_dispatcher_type="alltoall", expert_model_parallel_size=2)
GROUPED = LOOPED.but(moe_grouped_gemm=True)
OVERLAPPED = GROUPED.but(overlap_moe_expert_parallel_comm=True)
PLAIN = Config(micro_batch_size=2)
AWARE = PLAIN.but(use_precision_aware_optimizer=True)
OFFLOADED = AWARE.but(optimizer_cpu_offload=True)
FSDP = {"use_megatron_fsdp": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
TO_HOST = {"fine_grained_activation_offloading": True, "offload_modules": ("expert_fc1", "moe_act")}


def recomputing(module):
    return GROUPED.but(recompute_granularity="selective", recompute_modules=(module,))


# Each with the run that it is compared with.
RUNS = {
    "looped": (DEEPSEEK, LOOPED, None),
    "grouped": (DEEPSEEK, GROUPED, "looped"),
    "ep overlap": (DEEPSEEK, OVERLAPPED, "grouped"),
    "delayed gradients": (DEEPSEEK, OVERLAPPED.but(delay_wgrad_compute=True), "ep overlap"),
    **{name: (DEEPSEEK, recomputing(name), "grouped") for name in ("moe_act", "mla_up_proj", "layernorm")},
    "activation offload": (DEEPSEEK, GROUPED.but(**TO_HOST), "grouped"),
    "fsdp with experts": (DEEPSEEK, GROUPED.but(**FSDP, gradient_accumulation_fusion=False), "grouped"),
    "dense": (DENSE, PLAIN, None),
    "precision-aware": (DENSE, AWARE, "dense"),
    "half offload": (DENSE, OFFLOADED.but(optimizer_offload_fraction=0.5), "precision-aware"),
    "optimizer offload": (DENSE, OFFLOADED.but(overlap_cpu_optimizer_d2h_h2d=True), "half offload"),
    "fsdp": (DENSE, PLAIN.but(**FSDP), "dense"),
    "fp8": (FP8, PLAIN, "dense"),
    "fp8 recompute": (FP8, PLAIN.but(**RECOMPUTE), "fp8"),
    "fp8 weights": (FP8, PLAIN.but(fp8_param_gather=True), "fp8"),
    "stale scales": (FP8, AWARE.but(fp8_param_gather=True), None),
    "current scaling": (FP8.but(fp8_recipe="tensorwise"), AWARE.but(fp8_param_gather=True), "fp8"),
}
PROFILED = ("looped", "grouped", "ep overlap", "delayed gradients")
REHEARSED = ("fsdp with experts", "optimizer offload", "fp8 weights")
SAVE_MEMORY = (
    *("moe_act", "mla_up_proj", "layernorm", "activation offload", "precision-aware", "half offload"),
    *("optimizer offload", "fsdp", "fp8 weights", "current scaling"),
)


def requests():
    for job, config, _ in RUNS.values():
        check_config(job, ON_CPU, config)
    settings = {"software": ON_CPU, "steps": 0, "measure_memory": True}
    return {
        name: request(job, config, profile=name in PROFILED, rehearse=name in REHEARSED, **settings)
        for name, (job, config, _) in RUNS.items()
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("modern")


@pytest.fixture(scope="module")
def runs(folder):
    # Megatron offloads no tensor under 2^20 elements, which would take a CPU far longer.
    usual, small = builtin_settings._transformer, {"min_offloaded_tensor_size": 2**10}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtin_settings, "_transformer", lambda *given: usual(*given) | small)
        patch.setenv("NVTE_CPU_OFFLOAD_V1", "1")  # read once, as Transformer Engine loads
        return run_trials(folder, requests())


@pytest.mark.parametrize("name", [name for name, (_, _, plain) in RUNS.items() if plain])
def test_each_trains_the_same_model(runs, name):
    assert_same_training(runs[name], runs[RUNS[name][2]], loss=2e-3)


@pytest.mark.parametrize("name", SAVE_MEMORY)
def test_each_saves_memory(runs, name):
    assert peak(runs[name]) < 0.997 * peak(runs[RUNS[name][2]])


@pytest.mark.parametrize("name", ["activation offload", "half offload", "optimizer offload"])
def test_what_is_offloaded_arrives_on_the_host(runs, name):
    assert runs[name][0].peak_offloaded_bytes > runs[RUNS[name][2]][0].peak_offloaded_bytes


@pytest.mark.parametrize(
    "name", ["precision-aware", "half offload", "optimizer offload", "fp8", "fp8 recompute", "fp8 weights"]
)
def test_the_state_is_predicted(runs, name):
    job, config, _ = RUNS[name]
    assert predict_config(job, config, ON_CPU).peak_allocated_gib == pytest.approx(
        peak(runs[name]) / GIB, rel=0.03
    )


@pytest.mark.parametrize("name", REHEARSED)
def test_each_restores_its_checkpoint(runs, name):
    assert [one.error for one in runs[name][0].rehearsals] == [None] * 3


def test_a_combination_that_the_search_leaves_out_does_train_wrongly(runs):
    job, config, _ = RUNS["stale scales"]
    assert first_outside(job, ON_CPU, load_space("default"), None, config) == "use_precision_aware_optimizer"
    assert runs["stale scales"][0].steps[1].loss > 1.01 * runs["fp8 weights"][0].steps[1].loss


def events(folder, *names):
    return sorted((event for event in trace(folder) if event["name"] in names), key=lambda event: event["ts"])


def test_grouped_products_replace_the_loop_over_experts(runs, folder):
    looped, grouped = (
        len(events(folder / name, "_Linear", "_GroupedLinear")) for name in ("looped", "grouped")
    )
    assert events(folder / "grouped", "_GroupedLinear") and grouped < looped


def test_overlap_runs_one_micro_batch_s_forward_pass_inside_another_s_backward_pass(runs, folder):
    def turns(name):
        passes = [event["name"] for event in events(folder / name, "FusedAttnFunc", "FusedAttnFuncBackward")]
        return sum(this != following for this, following in pairwise(passes))

    assert turns("ep overlap") > turns("grouped") == 3


def test_delayed_weight_gradients_leave_the_experts_backward_pass(runs, folder):
    def products(name):
        starts = [event["ts"] for event in events(folder / name, "aten::mm")]
        spans = events(folder / name, "_GroupedLinearBackward")
        return sum(span["ts"] <= start <= span["ts"] + span["dur"] for span in spans for start in starts)

    assert 2 * products("delayed gradients") == products("ep overlap") > 0


def test_experts_and_fp8_are_predicted_at_full_width(tmp_path):
    chosen = [
        modern_case("mixtral-8x7b", 8, "ep=4 tp=2 sp alltoall grouped", layers=4),
        modern_case("deepseek-v3", 64, "ep=64 alltoall grouped selective=mla_up_proj,moe_act", layers=2),
        modern_case("llama3-8b fp8", 8, "fp8-params aware", layers=2),
    ]
    for one in compare(tmp_path, chosen, meta=True, software=Software()):
        assert abs(one.error) < 0.03, one
