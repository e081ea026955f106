"""Cuts layers of unequal cost into model chunks, so that the slowest pipeline stage has the fewest FLOPs."""

from itertools import product

import numpy as np

from autotune.knobs.arrays import Floats
from autotune.models.model import Model


def balanced_sizes(model: Model, seq_length: int, pp: int, vpp: int) -> list[int]:
    """Returns each chunk's number of layers, or nothing if the layers cannot be cut into so many."""
    of_kinds = [sum(block.forward_flops(seq_length) for block in layer) for layer in model.distinct_layers]
    before = np.cumsum([0, *(of_kinds[kind] for kind in model.kind_of_layer)])  # the FLOPs before each layer
    # The last chunk also has the head and any multi-token prediction.
    tail = model.training_flops(seq_length) / 3 - before[-1]
    stage = (before[-1] + tail) / pp
    targets = ([stage / vpp] * (pp - 1) + [max(stage - tail, 0) / vpp]) * vpp
    cuts = _nearest_cuts(before, model.chunk_starts, targets)
    if not cuts:
        return []

    def loads(cuts: list[int]) -> list[float]:
        by_stage = np.diff(before[cuts]).reshape(vpp, pp).sum(0)
        by_stage[-1] += tail
        return sorted(by_stage.tolist(), reverse=True)

    # A stage's chunks may all have missed their targets the same way, which moving single cuts evens out.
    best, earlier = loads(cuts), None
    while best != earlier:
        earlier = best
        for number, step in product(range(1, pp * vpp), (-1, 1)):
            place = cuts[number] + step
            if cuts[number - 1] < place < cuts[number + 1] and model.chunk_starts[place]:
                moved = [*cuts[:number], place, *cuts[number + 1 :]]
                if (own := loads(moved)) < best:
                    cuts, best = moved, own
    return [int(size) for size in np.diff(cuts)]


def _nearest_cuts(before: Floats, can_start: tuple[bool, ...], targets: list[float]) -> list[int]:
    """Returns the chunks' ends that miss the targets least, in squares, by dynamic programming."""
    spans = before[None] - before[:, None]  # from the row's layer up to the column's
    spans = np.where((spans > 0) & np.array(can_start)[:, None], spans, np.inf)
    misses, starts = np.where(before == 0, 0, np.inf), []
    for target in targets:
        options = misses[:, None] + (spans - target) ** 2
        misses = options.min(0)
        starts.append(options.argmin(0))
    if np.isinf(misses[-1]):
        return []
    cuts = [len(before) - 1]
    for of_end in reversed(starts):
        cuts.insert(0, int(of_end[cuts[0]]))
    return cuts
