"""Muon as Megatron shards it: each of a layer's matrices belongs whole to one data-parallel rank."""

import heapq
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autotune.models.block import Block
from autotune.models.costs import Array, Matmul, Parameter, Sharding, largest
from autotune.models.model import Model
from autotune.predictor.kernel_time import KernelTimer, slower
from autotune.predictor.pipeline import Updates

NEWTON_SCHULZ_STEPS = 5
# Megatron balances the ranks' FLOPs, as long as no shard exceeds this multiple of an even share of its
# bucket.
SHARD_SLACK = 1.3
# Megatron closes a bucket only once it holds at least this share of its largest matrix for each rank.
BUCKET_FLOOR = 0.9


class Muon(NamedTuple):
    padding: Array = 0  # elements that even out the ranks' shards of the weight and gradient buffers
    owned: Array = 0  # the elements that the fullest rank owns
    temporaries: Array = 0
    seconds: Array = 0


def muon(s: Updates, timer: KernelTimer) -> Muon:
    matrices = _dense_matrices(s.model, Sharding(s.tp))
    kinds, whole_kinds = list(matrices.values()), list(matrices)
    bucket_size = np.where(s.bucketed, s.table.bucket_size, 0)
    first_start, last_start = s.each_config("chunk_starts")
    first, later = _dealt(s, first_start, s.last, bucket_size), _dealt(s, last_start, False, 0)
    padding, *counts = first + (s.vpp - 1) * later
    owned = sum(count * kind.size for count, kind in zip(counts, kinds, strict=True))

    # A tensor group divides its matrices among its ranks. Each is orthogonalised whole, in batches of one
    # shape.
    seconds, batch_bytes = 2 * timer.gather(4 * owned, s.tp, 1), []
    for count, kind in zip(counts, whole_kinds, strict=True):
        own = np.ceil(count / s.tp)
        batch = np.clip(own, 1, s.table["muon_ns_batch_size"])
        stacked = np.where(batch > 1, 4 * batch * kind.size, 0)
        seconds = seconds + own / batch * _newton_schulz(timer, kind, batch)
        batch_bytes.append(np.where(count > 0, 8 * batch * kind.size + stacked, 0))

    # All the updates exist at once in fp32. A tensor group also holds the matrices that it gathered, and
    # returns the updates of the column-parallel ones and then of the others, each through three buffers.
    rows = _row_parallel_elements(counts, kinds, whole_kinds)
    returning = 8 * owned + 4 * np.maximum(3 * (owned - rows), owned + 2 * rows)
    temporaries = 4 * owned + largest(*batch_bytes)
    temporaries = np.where(s.tp > 1, np.maximum(temporaries + 4 * owned, returning), temporaries)
    if not s.model.moe:
        return Muon(padding, owned, temporaries, seconds)
    more = _experts(s, timer)
    return Muon(
        padding + more.padding, owned + more.owned, temporaries + more.temporaries, seconds + more.seconds
    )


def _experts(s: Updates, timer: KernelTimer) -> Muon:
    """Prices the routed experts' matrices. Each shape is dealt evenly over the experts' own ranks."""
    padding, owned, seconds, working = np.zeros((4, *s.number.shape))
    for parameters, layers in s.layer_parameters:
        for matrix in (p for p in parameters if p.expert and p.kind == "matrix"):
            size, count, ranks = matrix.outputs * matrix.inputs, layers * matrix.copies, s.expert_shards
            own = s.vpp * np.ceil(count / s.vpp / ranks)
            batch = np.clip(own, 1, s.table["muon_ns_batch_size"])
            padding, owned = padding + (own * ranks - count) * size, owned + own * size
            seconds = seconds + own / batch * _newton_schulz(timer, matrix, batch)
            working = np.maximum(working, np.where(own > 0, np.where(batch > 1, 12, 8) * batch * size, 0))
    return Muon(padding, owned, 4 * owned + working, seconds)


def _newton_schulz(timer: KernelTimer, matrix: Parameter, batch: Array) -> Array:
    """Returns the seconds to stack and orthogonalise one batch of such matrices."""
    short, long = np.minimum(matrix.outputs, matrix.inputs), np.maximum(matrix.outputs, matrix.inputs)
    products = [(short, short, long), (short, short, short), (short, long, short)]
    kernels = NEWTON_SCHULZ_STEPS * sum(timer.product(Matmul("", *shape, batch)) for shape in products)
    kernels = kernels + timer.stream(np.where(batch > 1, 8 * batch * short * long, 0), 0)
    return slower(kernels, timer.issue(NEWTON_SCHULZ_STEPS + 3))


def _dense_matrices(model: Model, sharding: Sharding) -> dict[Parameter, Parameter]:
    """Maps each distinct matrix of the layers and the head, except the experts', to one rank's part of it."""
    return {
        whole: part
        for block in (*model.blocks, model.head)
        for whole, part in zip(block.matrices(Sharding()), block.matrices(sharding), strict=True)
        if not whole.expert
    }


def _row_parallel_elements(counts: list[Array], kinds: list[Parameter], whole: list[Parameter]) -> Array:
    """Returns the most elements of row-parallel matrices that one rank of a tensor group can get.

    Matrices of equal cost are dealt in turn, so some ranks get only the row-parallel ones of such a pair.
    """
    elements = 0
    for row, matrix in enumerate(whole):
        if matrix.split == "row":
            twins = [
                n for n, other in enumerate(whole) if other.split == "column" and other.size == matrix.size
            ]
            count = counts[row] + sum(np.minimum(counts[twin], counts[row]) for twin in twins[:1])
            elements = elements + count * kinds[row].size
    return elements


def _dealt(s: Updates, start: Array, has_head: Array, bucket_size: Array) -> Array:
    """Returns a model chunk's padding, and then how many of each distinct matrix its fullest rank owns."""
    model, wholes = s.model, list(_dense_matrices(s.model, Sharding()))

    def numbered(blocks: Sequence[Block]) -> list[int]:
        return [wholes.index(m) for block in blocks for m in block.matrices(Sharding()) if not m.expert]

    parts = {tp: tuple(_dense_matrices(model, Sharding(tp)).values()) for tp in np.unique(s.tp).tolist()}
    of_layers, of_head = [numbered(layer) for layer in s.kinds], numbered([model.head])

    def deal(
        tp: int, start: int, layers: int, has_head: int, ranks: int, bucket_size: int
    ) -> tuple[int, ...]:
        # `layers` is a mean, which can reach past the model's end. Its last kinds of layer then repeat.
        past_end = (model.kind_of_mtp_layer or model.kind_of_layer[-1:]) * layers
        kinds = (model.kind_of_layer[start:] + past_end)[:layers]
        forwards = [matrix for kind in kinds for matrix in of_layers[kind]] + (of_head if has_head else [])
        return _deal(parts[tp], tp > 1, tuple(reversed(forwards)), ranks, bucket_size)

    cases = np.stack(
        np.broadcast_arrays(s.tp, start, s.chunk_layers, has_head, s.replicas, bucket_size), axis=-1
    )
    rows = [tuple(case) for case in cases.reshape(-1, 6).astype(np.int64).tolist()]
    answers = {case: deal(*case) for case in set(rows)}
    return np.array([answers[case] for case in rows], float).T.reshape(-1, *cases.shape[:-1])


@lru_cache(maxsize=2**14)
def _deal(
    matrices: tuple[Parameter, ...], is_split: bool, kinds: tuple[int, ...], ranks: int, bucket_size: int
) -> tuple[int, ...]:
    """`kinds` indexes `matrices` in the order of Megatron's buffers, from the last layer to the first."""
    sizes = [int(matrix.size) for matrix in matrices]
    costs = [matrix.size * min(matrix.outputs, matrix.inputs) for matrix in matrices]
    busy = max(min(ranks, len(kinds)), 1)  # Any further ranks get no matrix.
    work, owned, padding = np.zeros(busy), np.zeros((busy, len(matrices)), int), 0
    for bucket in _buckets(kinds, sizes, ranks, bucket_size):
        elements = sum(sizes[kind] for kind in bucket)
        loads = np.zeros(busy, np.int64)
        for kind in sorted(bucket, key=lambda kind: -costs[kind]):
            rank = loads.argmin()
            room = SHARD_SLACK * elements / ranks - sizes[kind]
            if loads[rank] <= room:
                rank = np.where(loads <= room, work, np.inf).argmin()
            loads[rank] += sizes[kind]
            work[rank] += costs[kind]
            owned[rank, kind] += 1
        padding += ranks * int(loads.max()) - elements
    # These are bytes per element. Row-parallel matrices need more while a tensor group returns their updates.
    weights = [matrix.size * (28 if is_split and matrix.split == "row" else 20) for matrix in matrices]
    return padding, *owned[(owned @ weights).argmax()].tolist()


def _buckets(kinds: Sequence[int], sizes: list[int], ranks: int, bucket_size: int) -> list[list[int]]:
    """A bucket ends once it is large enough and the next matrix would lengthen its shards."""
    if not bucket_size:
        return [list(kinds)]
    buckets: list[list[int]] = [[]]
    loads, fullest, filled, largest_size = [0] * min(ranks, len(kinds)), 0, 0, 0  # `loads` is a heap
    for kind in kinds:
        full = filled >= max(bucket_size, BUCKET_FLOOR * ranks * largest_size)
        if full and loads[0] + sizes[kind] > fullest:
            buckets.append([])
            loads, fullest, filled, largest_size = [0] * len(loads), 0, 0, 0
        buckets[-1].append(kind)
        fullest = max(fullest, loads[0] + sizes[kind])
        heapq.heapreplace(loads, loads[0] + sizes[kind])
        filled, largest_size = filled + sizes[kind], max(largest_size, sizes[kind])
    return buckets
