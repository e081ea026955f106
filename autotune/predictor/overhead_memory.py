"""Memory that PyTorch's count of allocated bytes leaves out, on the device and on the host."""

import numpy as np

from autotune.job.software import Software
from autotune.models.costs import Array
from autotune.predictor.activation_memory import ActivationMemory
from autotune.predictor.pipeline import Parts, Passes
from autotune.units import GIB

ROUTING_MARGIN = "margin for uneven routing"
CUDA_CONTEXT = 1.2 * GIB  # including the kernels that cuBLAS, cuDNN and Transformer Engine load
NCCL_COMMUNICATOR = 0.4 * GIB
FLEX_BUFFERS = 1 * GIB  # what DeepEP registers with NVLink and the network
USER_BUFFERS = 10  # how many full copies of the hidden states tensor-parallel overlap registers
# What the caching allocator holds beyond the peak, as fractions of the permanent bytes and of those that are
# allocated and freed within a step. They are set from the reserved bytes of SimuMax's B200 runs.
RESERVE_OF_KEPT, RESERVE_OF_PASSING = 0.03, 0.11
# The host runs this many layers ahead of the GPU: CUDA queues about 1,024 kernels, and a layer has 85.
HOST_LEAD = 12
CUDA_PROCESS = 4 * GIB  # host memory of a rank: Python, PyTorch, and CUDA's libraries
CPU_PROCESS = 0.4 * GIB


def outside_allocator(p: Passes, memory: ActivationMemory) -> Parts:
    """Returns the device memory beyond the allocated bytes. Those assume even routing, so it has a margin."""
    margin, batch = {ROUTING_MARGIN: memory.imbalance_margin()}, memory.batch
    if p.kernels.on_cpu:
        return margin
    # NCCL has a communicator for the whole job and one per parallel group. Pipelines add one for the
    # embedding.
    sizes: list[Array] = [p.job.gpus, p.tp, p.cp, p.replicas, p.pp, p.pp]
    if p.model.moe:
        sizes += [p.table.ep, p.table.expert_tp, p.table.expert_replicas]
    communicators = np.count_nonzero(np.stack(np.broadcast_arrays(*sizes)) > 1, axis=0)
    return margin | {
        "allocator reserve": _idle_blocks(p, memory),
        "dispatcher buffers": np.where(p.table.equals("moe_token_dispatcher_type", "flex"), FLEX_BUFFERS, 0),
        "CUDA context and NCCL": CUDA_CONTEXT
        + NCCL_COMMUNICATOR * communicators
        + p.job.gpu.extra_memory_gib * GIB,
        "tensor-overlap buffers": np.where(
            p.table["tp_comm_overlap"], USER_BUFFERS * batch.gathered_bytes, 0
        ),
    }


def _idle_blocks(p: Passes, memory: ActivationMemory) -> Array:
    """Returns what the allocator holds for two particular causes, on top of its usual reserve.

    It reuses memory that NCCL sent or received only once the GPU has got that far, so such tensors pile up
    while the host runs ahead. And the compiled loss's gradient fits no free block.
    """
    layer = p.sum_layers(memory.costs.idle_bytes) / np.maximum(p.layers, 1)
    compiled_loss = p.last & (p.kernels.loss_fusion == "native")
    return np.minimum(p.layers, HOST_LEAD) * layer + np.where(
        compiled_loss, 2 * p.model.head.logits(memory.batch), 0
    )


def allocator_reserve(software: Software, kept: Array, passing: Array) -> Array:
    return 0 if software.device == "cpu" else RESERVE_OF_KEPT * kept + RESERVE_OF_PASSING * passing


def host_bytes(p: Passes, memory: ActivationMemory) -> Array:
    """Returns one rank's host memory, without the tensors of a CPU rank."""
    return (CPU_PROCESS if p.kernels.on_cpu else CUDA_PROCESS) + memory.pinned_bytes()
