"""Predicted memory against arithmetic that can be done by hand, and against single published figures."""

import pytest

from autotune.job.loading import make_job
from autotune.job.software import Software, plain_torch
from autotune.knobs.config import Config
from autotune.predictor.predict import predict_config
from autotune.units import GIB, MIB

ESM = make_job("esm2-15b", 8)
ESM_PARAMETERS = 15_129_584_768  # with the vocabulary padded to 128
SBH = 1024 * 5120
LLAMA = make_job("llama3-8b", 8)
STATE = ("weights", "gradients", "optimizer state")


def predict(job=ESM, software=None, **knobs):
    return predict_config(job, Config(**knobs), software or Software())


def recompute(method, layers):
    return {"recompute_granularity": "full", "recompute_method": method, "recompute_num_layers": layers}


def layers_held(prediction, micro_batch_size=1):
    """ESM-2's activations, in layers of 32 sbh."""
    return prediction.memory_gib["activations"] * GIB / (32 * SBH * micro_batch_size)


@pytest.mark.parametrize(
    ("fp32", "sharded", "bytes_each"),
    [(True, False, 18), (False, False, 16), (True, True, 7.5), (False, True, 5.5)],
)
def test_state_has_megatrons_bytes_for_each_parameter(fp32, sharded, bytes_each):
    parts = predict(grad_reduce_in_fp32=fp32, use_distributed_optimizer=sharded).memory_gib
    assert sum(parts[label] for label in STATE) * GIB == pytest.approx(bytes_each * ESM_PARAMETERS)


@pytest.mark.parametrize(
    ("master", "first", "second", "copies", "copies_from_2_13"),
    [
        ("fp32", "fp32", "fp32", 0, 0),
        ("fp32", "bf16", "bf16", 2, 0),
        ("fp32", "bf16", "fp32", 1, 1),
        ("fp32", "fp16", "fp16", 2, 2),
        ("fp32", "fp8", "fp8", 2, 2),
        ("fp16", "bf16", "bf16", 3, 1),
        ("fp16", "fp8", "bf16", 3, 3),
    ],
)
def test_adam_makes_an_fp32_copy_of_its_narrow_state(master, first, second, copies, copies_from_2_13):
    """Only Transformer Engine 2.13 and later read two bf16 moments as they are."""
    knobs = {"main_params_dtype": master, "exp_avg_dtype": first, "exp_avg_sq_dtype": second}
    job = make_job("esm2-15b", 1, seq_length=8, global_batch_size=1)  # so that activations are negligible
    for software, expected in ((Software(), copies), (Software(bf16_moments_kernel=True), copies_from_2_13)):
        prediction = predict(job, software, use_precision_aware_optimizer=True, **knobs)
        assert prediction.memory_gib.get("temporaries", 0) * GIB / (4 * ESM_PARAMETERS) == pytest.approx(
            expected, abs=0.01
        )


def test_the_peak_can_come_only_at_the_first_update():
    """Megatron-LM#637: passes that fit say nothing about the optimizer step."""
    prediction = predict(
        grad_reduce_in_fp32=False, use_distributed_optimizer=False, tensor_model_parallel_size=4
    )
    (phases,) = prediction.stage_allocated_gib
    assert prediction.peak_phase == "optimizer step"
    assert prediction.memory_gib["fp32 copy of gradients"] == pytest.approx(
        2 * prediction.memory_gib["gradients"]
    )
    assert phases["backward"] < 65 < phases["optimizer step"] == prediction.peak_allocated_gib


def test_a_layer_keeps_32_sbh():
    assert layers_held(predict(micro_batch_size=4), 4) == pytest.approx(48, rel=0.01)


@pytest.mark.parametrize("job", [ESM, LLAMA, make_job("gpt3-6.7b", 8)], ids=str)
@pytest.mark.parametrize(
    ("software", "backend"), [(Software(), "auto"), (Software(), "flash"), (plain_torch("cuda"), "auto")]
)
def test_recomputing_fused_attention_saves_nothing_and_costs_time(job, software, backend):
    """Megatron-LM#464."""
    plain = predict(job, software, attention_backend=backend, micro_batch_size=2)
    selective = predict(
        job, software, attention_backend=backend, micro_batch_size=2, recompute_granularity="selective"
    )
    assert selective.peak_memory_gib >= plain.peak_memory_gib
    assert selective.step_time_s > plain.step_time_s


def test_recomputing_unfused_attention_drops_the_attention_matrices():
    job = make_job("gpt3-6.7b", 8)
    saving = predict(job, attention_backend="unfused").peak_allocated_gib
    saving -= predict(job, attention_backend="unfused", recompute_granularity="selective").peak_allocated_gib
    assert saving * GIB == pytest.approx(32 * 5 * 32 * 2048**2, rel=0.05)


def test_uniform_sizes_groups_and_block_counts_layers():
    """Megatron-LM#1226: a larger number means more memory under `uniform`, and less under `block`."""

    def held(method, layers):
        return layers_held(predict(micro_batch_size=4, **recompute(method, layers)), 4)

    assert held("uniform", 1) == pytest.approx(48 / 16 + 1, rel=0.01)
    assert held("uniform", 4) == pytest.approx(12 / 16 + 4, rel=0.01)
    head = 5 / 16  # under `block` the peak comes while the head's five tensors are alive
    assert held("block", 4) == pytest.approx(4 / 16 + 44 + head, rel=0.01)
    assert held("block", 24) == pytest.approx(24 / 16 + 24 + head, rel=0.01)


@pytest.mark.parametrize(
    ("chunks", "global_batch_size", "layers"), [(None, 2048, 48), (None, 4, 24), (3, 2048, 60), (3, 8, 48)]
)
def test_the_first_stage_holds_the_micro_batches_in_flight(chunks, global_batch_size, layers):
    job = ESM.but(global_batch_size=global_batch_size)
    prediction = predict(job, pipeline_model_parallel_size=4, virtual_pipeline_model_parallel_size=chunks)
    first = prediction.stage_allocated_gib[0]
    assert (first["backward"] - first["optimizer step"]) * GIB / (32 * SBH) == pytest.approx(layers, rel=0.03)


def test_logits_can_make_the_last_stage_the_worst():
    prediction = predict(LLAMA, pipeline_model_parallel_size=4, **recompute("uniform", 1))
    assert prediction.peak_stage == 3
    assert prediction.memory_gib["logits and loss"] * GIB == 6 * 8192 * 128256


def test_offload_moves_layers_to_pinned_blocks_of_every_rank():
    plain, offloaded = predict(), predict(cpu_offloading_num_layers=10)
    assert (plain.peak_allocated_gib - offloaded.peak_allocated_gib) * GIB == pytest.approx(10 * 32 * SBH)
    # Tensors of 10 and 40 MiB take blocks of 16 and 64.
    assert (offloaded.host_memory_gib - plain.host_memory_gib) * GIB == pytest.approx(8 * 10 * 32 * SBH * 1.6)


def test_the_device_holds_more_than_is_allocated_and_a_cpu_does_not():
    on_gpu = predict(tensor_model_parallel_size=2)
    assert (
        1.03 * on_gpu.peak_allocated_gib + 1 < on_gpu.peak_memory_gib < 1.09 * on_gpu.peak_allocated_gib + 3
    )
    on_cpu = predict(make_job("esm2-8m", 2, gpu_type="cpu"), plain_torch("cpu"))
    assert on_cpu.peak_memory_gib == on_cpu.peak_allocated_gib


def test_muon_keeps_one_moment_and_its_batches_take_memory():
    job = make_job("esm2-650m", 1, optimizer="muon")
    adam, muon = predict(job.but(optimizer="adam")), predict(job)
    assert muon.memory_gib["optimizer state"] == pytest.approx(
        adam.memory_gib["optimizer state"] * 8 / 12, rel=0.01
    )
    peaks = [
        predict(job, muon_ns_batch_size=size).stage_allocated_gib[0]["optimizer step"] for size in (1, 4, 16)
    ]
    assert peaks[0] < peaks[1] < peaks[2]


def test_muon_pads_its_buffers_when_ranks_outnumber_matrices():
    job = make_job("esm2-650m", 256, optimizer="muon")
    assert predict(job).memory_gib["weights"] * GIB == pytest.approx(2 * 256 * 1280 * 5120, rel=0.01)


def test_a_published_b200_run():
    """MooreThreads/SimuMax, b200_release_v1.2_summary.json: Llama 3 70B cut to 12 layers, at TP 2."""
    job = make_job("llama3-70b", 8, gpu_type="b200", seq_length=4096, global_batch_size=16)
    job = job.but(model=job.model.but(num_layers=12, vocab_size=128257))
    prediction = predict(
        job,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
        tensor_model_parallel_size=2,
        sequence_parallel=True,
    )
    assert prediction.peak_allocated_gib * GIB == pytest.approx(62_136 * MIB, rel=0.01)
    assert prediction.step_time_s == pytest.approx(0.7255, rel=0.08)


def test_the_allocator_holds_more_as_the_ring_grows_and_under_the_compiled_loss():
    def reserve(ranks, **knobs):
        job = make_job("llama2-7b", 8, seq_length=4096 * ranks, global_batch_size=8)
        return predict(job, context_parallel_size=ranks, **knobs).memory_gib["allocator reserve"]

    keys_and_values = 2 * 2 * 4096 * 4096 / GIB
    assert reserve(8) - reserve(2) == pytest.approx(6 * 12 * keys_and_values, rel=0.05)
    assert reserve(1, cross_entropy_loss_fusion=True) - reserve(1) > 2 * 4096 * 32000 / GIB
