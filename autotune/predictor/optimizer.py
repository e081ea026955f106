"""The model's state, and the optimizer step that updates it."""

from typing import NamedTuple

import numpy as np

from autotune.models.costs import Array
from autotune.predictor.kernel_time import KernelTimer
from autotune.predictor.muon import Muon, muon
from autotune.predictor.pipeline import Parts, Updates
from autotune.predictor.weights import weights_and_gradients

# Bytes that a step moves for each parameter: norm, clipping, update, and the copy to bf16.
ADAM_TRAFFIC = 4 + 8 + 28 + 6
UNFUSED_ADAM_TRAFFIC = 4 + 16 + 80 + 6
MUON_TRAFFIC = 4 + 8 + 84 + 6
UNSCALING_TRAFFIC = 8  # fp16 divides the gradients by the loss scale
STEP_OPERATORS = 60  # the operators that the host issues, however many tensors there are
TENSOR_OPERATORS = 0.2  # Python's loops over the tensors: on every rank, and again on the rank that owns one
# The time in which a rank's share of the host's cores updates one parameter. It comes from Megatron-Bridge's
# offload ablation on H100s.
HOST_ADAM_S = 1.35e-9
_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}


class Optimizer(NamedTuple):
    buffer: Array  # elements of the weight buffer, and of the gradient buffer, before FSDP shards them
    state: Parts  # bytes that stay through the step
    temporaries: Parts  # bytes that the optimizer step adds
    seconds: Array
    host_bytes: Array


def optimizer(s: Updates, timer: KernelTimer) -> Optimizer:
    table, is_muon = s.table, s.job.optimizer == "muon"
    matrices = muon(s, timer) if is_muon else Muon()
    # Under LoRA a stage may train nothing, and its traffic is priced as shares of this size.
    buffer = np.maximum(s.sum_parameters(lambda parameter: parameter.size) + matrices.padding, 1)
    adam = s.sum_parameters(lambda p: 0 if is_muon and p.kind == "matrix" else p.size / s.shards_of(p))
    master, moments, reads_narrow = _adam_bytes(s)
    offloaded = adam * np.where(table["optimizer_cpu_offload"], table["optimizer_offload_fraction"], 0)
    # The offloading optimizer moves the master weights to the host only if it is precision-aware and owns
    # them.
    left_behind = np.where(table["use_precision_aware_optimizer"], 0, master) * offloaded
    state = weights_and_gradients(s, buffer, matrices.padding) | {
        # Muon has an fp32 master weight and one moment.
        "optimizer state": (master + moments) * (adam - offloaded) + left_behind + 8 * matrices.owned
    }

    widened = np.where((s.gradient_bytes == 2) & ~reads_narrow, 4 * (adam + matrices.owned), 0)
    widened = widened - np.where(
        (s.gradient_bytes == 2) & table["use_precision_aware_optimizer"], 4 * offloaded, 0
    )
    working = np.maximum(matrices.temporaries, _adam_temporaries(s, adam))
    working = working + np.where(reads_narrow, _widened_state_bytes(s) * adam, 0)
    if s.job.gpu_type == "cpu":  # gloo's reduce-scatter works on a copy of the buffer, just before the step
        working = np.maximum(working, np.where(s.shards > 1, state["gradients"], 0) - widened)

    each = ADAM_TRAFFIC if s.kernels.fused else UNFUSED_ADAM_TRAFFIC
    traffic = each * (adam - offloaded) + MUON_TRAFFIC * matrices.owned
    if s.job.precision == "fp16":
        traffic = traffic + UNSCALING_TRAFFIC * (adam + matrices.owned)
    # Widening reads half as much as it writes, and the gradient buffer is zeroed for the next step.
    traffic = traffic + 1.5 * widened + state["gradients"]
    visits = s.sum_parameters(lambda p: p.copies * (1 + 1 / s.shards_of(p)))
    issue = timer.issue(STEP_OPERATORS + TENSOR_OPERATORS * visits)
    copies = timer.host_copy(8 * offloaded) * np.where(table["overlap_cpu_optimizer_d2h_h2d"], 0.5, 1)
    seconds = timer.stream(traffic) + issue + matrices.seconds + HOST_ADAM_S * offloaded + copies
    temporaries = {"fp32 copy of gradients": widened, "temporaries": working}
    return Optimizer(buffer, state, temporaries, seconds, 16 * offloaded)  # The host also holds gradients.


def moments_share(s: Updates) -> Array:
    """Returns the fraction of Adam's state that its two moments take."""
    master, moments, _ = _adam_bytes(s)
    return moments / (master + moments)


def _adam_bytes(s: Updates) -> tuple[Array, Array, Array]:
    """Returns the bytes of a master weight, those of its moments, and whether Adam reads bf16 gradients."""
    table = s.table
    master, first, second = (
        table.map(f"{name}_dtype", _BYTES.get) for name in ("main_params", "exp_avg", "exp_avg_sq")
    )
    offloading, fsdp = table["optimizer_cpu_offload"], table["use_megatron_fsdp"]
    # Under any scaling but delayed, Megatron quantizes the weights from fp32 masters that it keeps itself.
    owns_masters = (s.job.recipe in (None, "delayed", "nvfp4")) | (master < 4)
    reads_narrow = table["use_precision_aware_optimizer"] & owns_masters & ~offloading
    # A bf16 weight is the upper half of its master, so the optimizer stores only the lower.
    remainders = reads_narrow & ~fsdp & ~s.gathers_quantized & (s.job.dtype == "bf16")
    return (
        np.where(offloading, 4, np.where(remainders, 2, master)),
        np.where(offloading, 8, first + second),
        reads_narrow,
    )


def _widened_state_bytes(s: Updates) -> Array:
    """Transformer Engine's Adam makes an fp32 copy of all its narrow state at once, for its kernel.

    From 2.13 on, the kernel reads the moments as they are if both are bf16. The stand-ins run such a release.
    Where the release is unknown, the copy is priced.
    """
    software = s.table.software
    moments = ("exp_avg_dtype", "exp_avg_sq_dtype")
    narrow = sum(np.where(s.table.equals(name, "fp32"), 0, 4) for name in moments)
    read_as_is = np.all([s.table.equals(name, "bf16") for name in moments], axis=0)
    read_as_is = read_as_is & (software.bf16_moments_kernel or software.standin_kernels)
    return np.where(read_as_is, 0, narrow) + np.where(s.table.equals("main_params_dtype", "fp32"), 0, 4)


def _adam_temporaries(s: Updates, owned: Array) -> Array:
    """PyTorch's own Adam builds its denominators: all at once on a GPU, and tensor by tensor on a CPU."""
    if s.kernels.fused:
        return 0
    if not s.kernels.on_cpu:
        return 4 * owned
    matrix = s.largest_matrix_size if s.job.optimizer == "adam" else 0
    tensor = np.minimum(np.maximum(matrix, np.where(s.first | s.last, s.output_layer.size, 0)), owned)
    return 8 * tensor + 4 * np.minimum(matrix, owned - tensor)
