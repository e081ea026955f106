"""Each knob moves the predicted time the way that physics says."""

from itertools import pairwise

import pytest

from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.knobs.kernels import kernels_of
from autotune.predictor.kernel_time import CONSTANTS, KernelTimer
from autotune.predictor.predict import predict_config
from autotune.space.rules import check_config

ESM = make_job("esm2-15b", 8)
TWO_WAY = Config(tensor_model_parallel_size=2, micro_batch_size=2)


def predict(job, config, **changes):
    check_config(job, Software(), config.but(**changes))
    return predict_config(job, config.but(**changes), Software())


def falling(values):
    return all(earlier > later for earlier, later in pairwise(values))


@pytest.mark.parametrize("job", [ESM, make_job("llama3-8b", 64, gpu_type="a100")], ids=str)
def test_each_overlap_and_each_saved_pass_gains_time(job):
    config, times = TWO_WAY.but(sequence_parallel=True), []
    for change in (
        {},
        {"overlap_grad_reduce": True},
        {"overlap_param_gather": True},
        {"average_in_collective": True},
        {"grad_reduce_in_fp32": False},
        {"tp_comm_overlap": True},
    ):
        config = config.but(**change)
        times.append(predict(job, config).step_time_s)
    assert falling(times)


def test_buckets_can_be_too_small_and_too_large():
    job, config = make_job("esm2-650m", 64), Config(micro_batch_size=32, overlap_grad_reduce=True)
    small, usual, whole = (
        predict(job, config, bucket_size=size).step_time_s for size in (10**6, None, 10**9)
    )
    assert usual < min(small, whole)


def test_only_one_micro_batch_can_hide_the_reduction():
    job = make_job("esm2-15b", 16, gpus_per_node=1)
    blocking, overlapped = (predict(job, Config(), overlap_grad_reduce=on).time_s for on in (False, True))
    assert (
        0.8 * blocking["gradient reduction"]
        < overlapped["gradient reduction"]
        < blocking["gradient reduction"]
    )


def test_offload_is_never_free_and_stalls_once_the_host_link_is_full():
    plain = predict(ESM, TWO_WAY, micro_batch_size=8).step_time_s
    costs = [
        predict(ESM, TWO_WAY, micro_batch_size=8, cpu_offloading_num_layers=layers).step_time_s / plain - 1
        for layers in (40, 20, 2, 1)
    ]
    assert falling([*costs, 0])
    assert costs[0] > 1 and costs[-1] < 0.01


def test_gpus_that_share_a_host_link_offload_more_slowly():
    config = TWO_WAY.but(cpu_offloading_num_layers=30)
    alone = ESM.but(gpu=ESM.gpu.but(gpus_per_host_link=1))
    assert predict(ESM, config).time_s["offload"] > 2 * predict(alone, config).time_s["offload"]


def test_full_recompute_costs_a_forward_pass_and_block_its_share():
    config = TWO_WAY.but(micro_batch_size=8)
    plain = predict(ESM, config).step_time_s
    full = config.but(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    whole = predict(ESM, full).step_time_s - plain
    half = predict(ESM, full, recompute_method="block", recompute_num_layers=24).step_time_s - plain
    assert whole / plain == pytest.approx(1 / 3, rel=0.1)
    assert half == pytest.approx(whole / 2, rel=0.01)


@pytest.mark.parametrize("chunks", [1, 4])
def test_the_bubble_is_the_textbook_one(chunks):
    config = Config(
        pipeline_model_parallel_size=4, virtual_pipeline_model_parallel_size=chunks, micro_batch_size=8
    )
    prediction = predict(ESM.but(global_batch_size=128), config)  # 8 micro batches
    bubble = prediction.time_s["pipeline bubble"]
    assert bubble / (prediction.step_time_s - bubble) == pytest.approx(3 / (8 * chunks), rel=0.08)


def test_small_micro_batches_wait_for_launches():
    job = make_job("esm2-35m", 8)
    one, two, many = (predict(job, Config(micro_batch_size=size)) for size in (1, 2, 256))
    assert two.step_time_s == pytest.approx(one.step_time_s / 2, rel=0.02)
    assert many.time_s.get("waiting for kernel launches", 0) < 0.01 * many.step_time_s


def test_traffic_is_slower_between_nodes_unless_nvlink_joins_them():
    def traffic(gpu_type, gpus_per_node):
        job = make_job("llama3-70b", 8, gpu_type=gpu_type, gpus_per_node=gpus_per_node)
        return predict(job, Config(tensor_model_parallel_size=8)).time_s["tensor-parallel traffic"]

    assert falling([traffic("h100", per_node) for per_node in (1, 4, 8)])
    assert traffic("gb200", 4) == traffic("gb200", 8)


def test_without_a_switch_a_group_has_only_the_links_between_its_members():
    def seconds_a_byte(gpu_type, ranks):
        job = make_job("llama3-8b", 4, gpu_type=gpu_type)
        kernels = kernels_of(Config(), job, Software())
        return KernelTimer(job, kernels, CONSTANTS).gather(1e10, ranks, 1) / (1 - 1 / ranks)

    assert seconds_a_byte("h100", 2) == pytest.approx(seconds_a_byte("h100", 4), rel=0.01)
    assert seconds_a_byte("gh200", 2) == pytest.approx(3 * seconds_a_byte("h100", 2), rel=0.01)
    assert seconds_a_byte("h100", 4) < seconds_a_byte("gh200", 4) < seconds_a_byte("gh200", 2) / 2


def test_unfused_attention_is_slower_and_larger_where_the_softmax_kernel_refuses_its_heads():
    job = make_job("esm2-650m", 8)  # It has 20 heads, and the kernel takes a multiple of four.
    config = Config(attention_backend="unfused", micro_batch_size=2, sequence_parallel=True)
    ten, twenty = (
        predict(job, config, tensor_model_parallel_size=4, micro_batch_size=size) for size in (2, 4)
    )
    assert ten.time_s["attention"] > 1.5 * twenty.time_s["attention"]
    assert ten.memory_gib["activations"] > 0.6 * twenty.memory_gib["activations"]


def test_batching_speeds_up_muon_on_small_matrices_only():
    def gain(model):
        job = make_job(model, 1, optimizer="muon")
        one, eight = (predict(job, Config(muon_ns_batch_size=size)).time_s["optimizer"] for size in (1, 8))
        return one / eight

    assert gain("esm2-150m") > 2
    assert gain("esm2-15b") == pytest.approx(1, abs=0.1)


def test_each_chunk_costs_time_so_interleaving_can_be_too_deep():
    """vuiseng9/megatron-tutorials measured 887, 665 and 745 ms on 8 H100s."""
    job = make_job("gpt2", 8, global_batch_size=32)
    shape = {"num_layers": 72, "hidden_size": 3072, "ffn_hidden_size": 12288, "kv_channels": 96}
    job = job.but(model=job.model.but(**shape, num_attention_heads=32, num_query_groups=32))
    config = TWO_WAY.but(sequence_parallel=True, pipeline_model_parallel_size=4, micro_batch_size=8)
    none, some, deep = (
        predict(job, config, virtual_pipeline_model_parallel_size=size).step_time_s for size in (None, 3, 9)
    )
    assert some < deep < none


def test_fsdp_slows_a_step_that_waits_for_the_host_by_a_third():
    job, overlapped = make_job("qwen3-4b", 4, seq_length=128), {"overlap_grad_reduce": True}
    job = job.but(gpu=job.gpu.but(intra_node_bandwidth=1e6))  # so that its traffic takes no time
    plain = Config(**overlapped, overlap_param_gather=True, grad_reduce_in_fp32=False)
    sharded = predict(job, plain, use_megatron_fsdp=True)
    assert sharded.step_time_s / predict(job, plain).step_time_s == pytest.approx(4 / 3, rel=0.05)


def test_a_router_in_fp32_widens_the_all_gather_dispatchers_sum_in_both_passes():
    job = make_job("qwen3-30b-a3b", 8)
    narrow = job.but(model=job.model.but(moe=job.model.model_dump()["moe"] | {"moe_router_dtype": None}))
    config = Config(expert_model_parallel_size=8, micro_batch_size=16)
    wide_s, narrow_s = (predict(each, config).time_s["expert-parallel traffic"] for each in (job, narrow))
    assert wide_s / narrow_s == pytest.approx((2 + 4) / (2 + 2), rel=0.02)
