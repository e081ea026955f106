"""The time spent on gradients and weights between the passes and the optimizer step."""

from typing import NamedTuple

import numpy as np

from autotune.models.costs import Array
from autotune.predictor.kernel_time import KernelTimer
from autotune.predictor.pipeline import Updates
from autotune.predictor.weights import gathered_bytes


class Traffic(NamedTuple):
    blocking: Array  # seconds that nothing can hide
    hideable: Array


class DataParallel(NamedTuple):
    accumulate: Array  # the seconds to add one micro batch's gradients to the buffer
    reduce: Traffic
    gather: Traffic
    sharding: Array  # FSDP's traffic for each micro batch, which the passes can hide


def data_parallel(s: Updates, timer: KernelTimer, buffer: Array) -> DataParallel:
    """Prices the traffic. `buffer` is the number of elements in the weight and in the gradient buffer."""
    table, grad, embedding = s.table, s.gradient_bytes, s.output_layer.size
    matrices = s.sum_layers(s.layer_matrix_sizes) + np.where(s.last, embedding, 0)
    # With accumulation fusion, the weight-gradient product adds to the buffer and hides much of that traffic.
    accumulate = timer.stream((grad / 2 if s.kernels.accumulation_fusion else 2 + 2 * grad) * matrices, 0)

    # A bucket ends with a whole matrix, so small buckets come out larger than requested.
    chunk = buffer / s.vpp
    bucket = np.hypot(table.bucket_size, s.mean_matrix_size)
    if s.job.optimizer == "muon":  # Muon's buckets hold at least one matrix for each rank.
        bucket = np.maximum(bucket, s.replicas * s.largest_matrix_size)
    bucket = np.where(s.bucketed, np.minimum(bucket, chunk), chunk)
    buckets = chunk / bucket + s.vpp - 1
    # The embedding's gradient comes last and its weights are needed first, so its bucket is never hidden.
    never_hidden = np.minimum(bucket + np.where(s.first, embedding, 0), chunk) / buffer

    def traffic(seconds: Array, overlapped: Array) -> Traffic:
        hideable = np.where(overlapped, seconds * (1 - never_hidden), 0)
        return Traffic(seconds - hideable + np.where(seconds > 0, timer.issue(buckets), 0), hideable)

    def collective(size: Array, of_experts: Array) -> Array:
        """Returns the seconds of a collective. The experts' part has its own buffers and ranks."""
        if not s.model.moe:
            return timer.gather(size, s.replicas, s.replica_stride, calls=buckets)
        share = of_experts / size
        dense = timer.gather(
            size - of_experts, s.replicas, s.replica_stride, np.maximum(buckets * (1 - share), 1)
        )
        return dense + timer.gather(
            of_experts, s.expert_replicas, s.expert_stride, np.maximum(buckets * share, 1)
        )

    size, sharded = grad * buffer, s.shards > 1
    halves = 2 if timer.on_cpu else np.where(sharded, 1, 2)  # gloo's reduce-scatter is an all-reduce
    reducing = collective(size, grad * s.expert_parameters) * halves
    weights, of_experts = 2 * buffer, 2 * s.expert_parameters
    if s.gathers_quantized.any():
        weights = weights - s.sum_parameters(lambda p: p.size * (2 - gathered_bytes(s, p)))
        of_experts = s.sum_parameters(lambda p: p.size * gathered_bytes(s, p) if p.expert else 0)
    gathering = np.where(sharded, collective(weights, of_experts), 0)
    reduce = traffic(reducing, table["overlap_grad_reduce"] | table.shards_gradients)
    gather = traffic(gathering, table["overlap_param_gather"] | table.shards_weights)
    # FSDP reduces after every backward pass, and gathers before every pass. The ends of each stay exposed.
    sharding = np.where(table.shards_gradients, reducing, 0) + np.where(
        table.shards_weights, 2 * gathering, 0
    )
    accumulate = accumulate + np.where(table.shards_gradients, sharding / np.maximum(s.layers, 1), 0)
    reduce = Traffic(reduce.blocking, np.where(table.shards_gradients, 0, reduce.hideable))
    gather = Traffic(gather.blocking, np.where(table.shards_weights, 0, gather.hideable))

    # Gradients are divided by the tokens of the step, or by the replicas unless the collective does that.
    scaled = table["calculate_per_token_loss"] | (~table["average_in_collective"] & (s.replicas > 1))
    blocking = reduce.blocking + np.where(scaled, timer.stream(2 * size, buckets), 0)
    if s.model.share_embeddings_and_output_weights:
        # The first and last stages add up their copies' gradients.
        distance = np.maximum((s.pp - 1) * s.stage_stride, 1)
        blocking = blocking + 2 * timer.gather(grad * embedding, np.minimum(s.pp, 2), distance)
    return DataParallel(accumulate, Traffic(blocking, reduce.hideable), gather, sharding)
