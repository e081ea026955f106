"""The time of the forward and backward passes: of each block, then of one stage, then of the pipeline."""

from typing import NamedTuple

import numpy as np

from autotune.models.costs import (
    ATTENTION,
    CONTEXT,
    EXPERT,
    LAUNCH,
    MATMUL,
    STREAM,
    SYNC,
    TENSOR,
    Array,
    largest,
)
from autotune.predictor.block_costs import CHECKPOINT_OPERATORS, BlockCosts
from autotune.predictor.kernel_time import KernelTimer, slower
from autotune.predictor.pipeline import Parts, Passes, total

OFFLOAD_INTERFERENCE = 0.03  # the fraction of a hidden copy's time that the kernels beside it lose
# Operators that the host issues for any forward pass, and for each model chunk's sends and receives. A
# backward pass has half.
SCHEDULE_OPERATORS, PIPELINE_OPERATORS = 10, 12
# The host's work for each of FSDP's collectives: a hook, a buffer and its views. On meta tensors, a dense
# layer's two gathers and one reduction add a third to its 51 operators.
FSDP_OPERATORS = 6
# The fraction of a pass's kernels that can hide the other pass's exchanges, without delay_wgrad_compute.
UNDELAYED_COVER = 2 / 3


class PassTime(NamedTuple):
    parts: Parts  # the seconds of all the passes of a step
    forward: Array  # the seconds of one micro batch on each stage
    backward: Array
    by_stage: Parts  # the seconds of one micro batch's passes on each stage


def pass_time(p: Passes, costs: BlockCosts, hidden_bytes: Array, timer: KernelTimer) -> PassTime:
    schedule = timer.issue(SCHEDULE_OPERATORS + np.where(p.pp > 1, PIPELINE_OPERATORS * p.vpp, 0))
    gathers, reductions = (
        timer.issue(FSDP_OPERATORS) * p.layers * sharded
        for sharded in (p.table.shards_weights, p.table.shards_gradients)
    )
    nothing: Parts = dict.fromkeys((MATMUL, ATTENTION, STREAM, TENSOR, CONTEXT, EXPERT), 0.0)
    forward = nothing | {LAUNCH: schedule + gathers}
    backward = nothing | {LAUNCH: schedule / 2 + gathers + reductions}
    blocks = [
        *zip(costs.layer_seconds, p.kind_layers, strict=True),
        (costs.embedding, p.first + p.depths),
        (costs.head, np.where(p.last, 1 + p.model.mtp_num_layers, 0)),
        (costs.next_token_input, p.depths),
    ]
    for seconds, count in blocks:
        _add(forward, seconds.forward, count)
        _add(backward, seconds.backward, count)

    again = _recompute(p, costs, timer)
    backward[LAUNCH] = backward[LAUNCH] + again.pop(LAUNCH)
    backward["recompute"] = total(again)
    if p.overlaps_experts.any():
        _overlap_exchanges(p, timer, forward, backward)
    for parts in (forward, backward):
        issue, unhidden = parts.pop(LAUNCH), parts.pop(SYNC, 0)
        kernels = total(parts)
        parts[LAUNCH] = unhidden + (issue if timer.on_cpu else slower(kernels, issue) - kernels)
        parts["offload"] = _offload(p, costs, timer, kernels + parts[LAUNCH])
        parts["pipeline traffic"] = _pipeline_traffic(p, hidden_bytes, timer, total(parts))

    # The slowest stage sets the pace, and the others fill and drain the pipeline.
    stage = dict(forward)
    _add(stage, backward)
    seconds = total(stage)
    slowest = seconds.argmax(axis=0)[None]
    parts = {
        label: p.micro_batches * np.take_along_axis(np.broadcast_to(part, seconds.shape), slowest, 0)[0]
        for label, part in stage.items()
    }
    middle = np.where(p.first | p.last, 0, seconds).max(axis=0)
    every_stage = seconds[0] + np.where(p.pp > 1, seconds[-1], 0) + np.maximum(p.pp - 2, 0) * middle
    parts["pipeline bubble"] = (every_stage - seconds.max(axis=0)) / p.vpp
    return PassTime(parts, total(forward), total(backward), stage)


def _recompute(p: Passes, costs: BlockCosts, timer: KernelTimer) -> Parts:
    """Returns the seconds of the forward work that a backward pass repeats."""
    layers, group = p.recomputed(p.chunk_layers)
    share = layers / np.maximum(p.chunk_layers, 1e-9)
    again: Parts = {LAUNCH: timer.issue(CHECKPOINT_OPERATORS) * p.vpp * layers / np.maximum(group, 1)}
    for seconds, count in zip(costs.layer_seconds, p.kind_layers, strict=True):
        for parts, repeats in ((seconds.forward, share * count), (seconds.recompute, count)):
            kernels = total({label: part for label, part in parts.items() if label != LAUNCH})
            _add(again, {LAUNCH: parts[LAUNCH], "kernels": kernels}, repeats)
    return again


def _overlap_exchanges(p: Passes, timer: KernelTimer, forward: Parts, backward: Parts) -> None:
    """Once the pipeline is full, a forward and a backward pass run together, and each one's kernels hide the
    other's exchanges."""
    exchanges = forward[EXPERT] + backward[EXPERT]
    kernels = sum(parts[label] for parts in (forward, backward) for label in (MATMUL, ATTENTION, STREAM))
    cover = kernels * np.where(p.table["delay_wgrad_compute"], 1, UNDELAYED_COVER)
    paired = np.where(p.overlaps_experts, 1 - p.in_flight / (p.micro_batches * p.vpp), 0)
    # The pieces of the two never line up exactly, so less is hidden than the shorter of them.
    hidden = (1 - timer.constants.exchange_cost) * cover / np.maximum(np.hypot(exchanges, cover), 1e-12)
    left = 1 - paired * (0 if timer.on_cpu else hidden)
    for parts in (forward, backward):
        parts[EXPERT] = left * parts[EXPERT]


def _offload(p: Passes, costs: BlockCosts, timer: KernelTimer, seconds: Array) -> Array:
    """Returns the time that offload adds. Its copies run beside every layer but the first and the last."""
    kinds, layer = costs.layer_bytes, seconds / np.maximum(p.layers, 1)
    one_copy = timer.host_copy(p.max_layers([kind.layer_offload for kind in kinds]))
    copies = p.offloaded * one_copy
    wait_for_all = copies - (p.layers - 2) * layer
    # The first offloaded layer must also have left before the layer that takes its memory starts.
    wait_for_first = one_copy - (p.layers - p.offloaded - 1) * layer
    waiting = np.where(p.offloaded > 0, largest(wait_for_all, wait_for_first, 0), 0)
    if p.table["fine_grained_activation_offloading"].any():
        of_modules = timer.host_copy(p.sum_layers([kind.module_offload for kind in kinds]))
        waiting, copies = waiting + np.maximum(of_modules - seconds, 0), copies + of_modules
    return waiting + OFFLOAD_INTERFERENCE * copies


def _pipeline_traffic(p: Passes, hidden_bytes: Array, timer: KernelTimer, seconds: Array) -> Array:
    """Returns the time that sends add. Only interleaving hides them, and in warm-up only if asked to."""
    sends = p.vpp * timer.send(hidden_bytes, p.pp, p.stage_stride)
    filling = (p.in_flight - 1) / (p.micro_batches * p.vpp)
    overlapped = np.select(
        [(p.vpp == 1) | ~p.table["overlap_p2p_comm"], p.table["overlap_p2p_comm_warmup_flush"]],
        [0, 1],
        1 - filling,
    )
    handoffs = np.where(p.pp > 1, p.vpp * timer.constants.handoff_s / timer.gpu.host_speed, 0)
    return overlapped * timer.exposed(sends, seconds) + (1 - overlapped) * (sends + handoffs)


def _add(parts: Parts, more: Parts, count: Array = 1) -> None:
    for label, part in more.items():
        parts[label] = parts.get(label, 0) + count * part
