"""The model's state, and the optimizer step that updates it."""

from typing import NamedTuple

import numpy as np

from autotune.predictor.machine import Machine, slower
from autotune.predictor.stages import Array, Parts, Stages, most, total

NEWTON_SCHULZ_STEPS = 5
# Bytes that a step moves for each parameter: norm, clipping, update, and the copy to bf16.
ADAM_TRAFFIC = 4 + 8 + 28 + 6
MUON_TRAFFIC = 4 + 8 + 84 + 6


class Optimizer(NamedTuple):
    state: Parts  # bytes that stay through the step
    temporaries: Parts  # bytes that the optimizer step adds
    seconds: Array


def gradient_bytes(s: Stages) -> Array:
    return np.where(s.table["grad_reduce_in_fp32"], 4, 2)


def shards(s: Stages) -> Array:
    """The ranks that share out the optimizer's state."""
    ranks = np.maximum(s.replicas // s.stack.num_distributed_optimizer_instances, 1)
    return np.where(s.table["use_distributed_optimizer"], ranks, 1)


def optimizer(s: Stages, machine: Machine) -> Optimizer:
    grad = gradient_bytes(s)
    owned = s.parameters / shards(s)
    muon, working, seconds = _muon(s, machine) if s.job.optimizer == "muon" else (0, 0, 0)
    adam = owned - muon
    state = {
        "weights": 2 * s.parameters,
        "gradients": grad * s.parameters,
        "optimizer state": 12 * adam + 8 * muon,
    }
    temporaries = {
        "fp32 copy of gradients": 4 * owned * (grad == 2),
        "temporaries": np.maximum(working, _adam_temporaries(s, adam)),
    }
    if s.job.gpu_type == "cpu":  # gloo's reduce-scatter works on a copy of the buffer, just before the step
        copy = grad * s.parameters * (shards(s) > 1)
        temporaries["temporaries"] += np.maximum(copy - total(temporaries), 0)
    traffic = ADAM_TRAFFIC * adam + MUON_TRAFFIC * muon + 6 * owned * (grad == 2) + grad * s.parameters
    issue = machine.issue(60 + s.tensors * (1 + 1 / shards(s)) / 2)
    return Optimizer(state, temporaries, machine.stream(traffic) + issue + seconds)


def _adam_temporaries(s: Stages, owned: Array) -> Array:
    """PyTorch's own Adam builds its denominators: all at once on a GPU, and tensor by tensor on a CPU."""
    if s.stack.fused_kernels:
        return 0
    if s.stack.device == "cuda":
        return 4 * owned
    matrix = most(*s.matrices) * (s.job.optimizer == "adam")
    largest = np.minimum(np.maximum(matrix, (s.first | s.last) * s.embedding), owned)
    return 8 * largest + 4 * np.minimum(matrix, owned - largest)


def _muon(s: Stages, machine: Machine) -> tuple[Array, Array, Array]:
    """The parameters that a rank updates with Muon, the bytes that takes, and the seconds.

    Each of a layer's matrices belongs to one data-parallel rank, and is orthogonalised whole on one
    rank of that tensor group.
    """
    model, h = s.model, s.model.hidden_size
    count = s.layers / shards(s)
    whole = np.maximum(count / s.tp, 1)  # matrices of each shape that the busiest rank orthogonalises
    batch = np.minimum(s.table["muon_ns_batch_size"], np.ceil(whole))
    seconds, batch_bytes = 0, 0
    for width in (
        model.query_size + 2 * model.kv_size,
        model.query_size,
        model.fc1_size,
        model.ffn_hidden_size,
    ):
        short, long = sorted((h, width))
        shapes = [(short, short, long), (short, short, short), (short, long, short)]
        kernels = NEWTON_SCHULZ_STEPS * sum(machine.matmul(*shape, batch) for shape in shapes)
        kernels += machine.stream(8 * batch * h * width * (batch > 1))  # stacking them
        seconds += whole / batch * slower(kernels, machine.issue(2 * NEWTON_SCHULZ_STEPS + 5))
        batch_bytes = np.maximum(batch_bytes, batch * h * width * (8 + 4 * (batch > 1)))
    owned = count * sum(s.matrices)
    seconds += 2 * machine.gather(4 * owned, s.tp, 1)
    # All the updates exist at once in fp32; across a tensor group, so do the buffers that carry them.
    return owned, owned * np.where(s.tp > 1, 16, 4) + batch_bytes, seconds
