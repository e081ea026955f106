"""What the blocks cost for one micro batch, whatever stage they are on.

Only a few knobs change that, so it is computed once for each setting of those, and copied to the rows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from autotune.knobs.config import KNOBS
from autotune.knobs.table import ConfigTable
from autotune.models.block import Block, Kernels, MicroBatch
from autotune.models.costs import (
    LAUNCH,
    Array,
    Launches,
    Operation,
    Peak,
    SavedTensor,
    Stream,
    largest,
    saved_bytes,
)
from autotune.models.model import Layer
from autotune.predictor.kernel_time import KernelTimer, OperationTimer
from autotune.predictor.pipeline import Parts

# The smallest tensor that Transformer Engine offloads, and the smallest that Megatron's own offloader does.
MIN_OFFLOADED_BYTES, MIN_OFFLOADED_ELEMENTS = 2 * 256 * 1024, 2**20
CHECKPOINT_OPERATORS = 4  # a checkpoint saves the random state, and starts a backward pass of its own
REPLAY_OPERATORS = 3  # a layer's CUDA graph has its inputs copied in, and is launched


class PassSeconds(NamedTuple):
    forward: Parts
    backward: Parts
    recompute: Parts  # what selective recompute runs again


class Offload(NamedTuple):
    """The bytes that one layer offloads to the host."""

    copied: Array
    pinned: Array  # PyTorch rounds each pinned block up to a power of two


class LayerBytes(NamedTuple):
    whole: Array  # what the layer saves while it runs
    kept: Array  # what stays on the GPU after selective recompute and fine-grained offload
    # The most that it holds beyond `whole` in its forward pass, beyond `kept` in its backward pass, and
    # beyond `whole` in a backward pass after full recompute.
    forward_peak: Array
    backward_peak: Array
    rebuilt_peak: Array
    routed: Array  # the part of `whole` that grows with the tokens of the rank's experts
    routed_kept: Array
    layer_offload: Offload
    module_offload: Offload


class BlockCosts(NamedTuple):
    layer_bytes: list[LayerBytes]  # The lists have an entry for each distinct layer.
    layer_seconds: list[PassSeconds]
    embedding: PassSeconds
    head: PassSeconds
    next_token_input: PassSeconds
    idle_bytes: list[Array]
    workspace_bytes: Array


def block_costs(table: ConfigTable, kernels: Kernels, timer: KernelTimer) -> BlockCosts:
    names = [name for name in table.columns if KNOBS[name].within_layer]
    rows, case_of = table.groups(names)
    return _copied(_Cases(table.only(names).take(rows), kernels, timer).costs(), case_of)


def _copied(costs: Any, rows: Array) -> Any:
    if isinstance(costs, np.ndarray):
        return costs.take(rows) if costs.ndim else costs
    if isinstance(costs, dict):
        return {label: _copied(part, rows) for label, part in costs.items()}
    if isinstance(costs, list | tuple):
        parts = [_copied(part, rows) for part in costs]
        return parts if isinstance(costs, list) else type(costs)(*parts)
    return costs


class _Cases:
    def __init__(self, table: ConfigTable, kernels: Kernels, timer: KernelTimer) -> None:
        self.table, self.model, self.timer = table, table.model, timer
        self.batch = MicroBatch(table, kernels)
        self.seconds = OperationTimer(timer, self.batch)
        self.whole_iteration = table.equals("cuda_graph_impl", "full_iteration")
        self.layer_graphs = ~self.whole_iteration & ~table.equals("cuda_graph_impl", "none")

    def costs(self) -> BlockCosts:
        model, kinds = self.model, self.model.distinct_layers
        return BlockCosts(
            [self._layer_bytes(layer) for layer in kinds],
            [self._pass_seconds(layer, self._replay()) for layer in kinds],
            self._pass_seconds([model.embedding]),
            self._pass_seconds([model.head]),
            self._pass_seconds([model.next_token_input] if model.mtp_num_layers else []),
            [sum(block.idle_bytes(self.batch) for block in layer) for layer in kinds],
            sum(
                largest(*(block.workspace_bytes(self.batch) for block in model.blocks if type(block) is kind))
                for kind in dict.fromkeys(map(type, model.blocks))
            ),
        )

    def _replay(self) -> list[Operation]:
        if not self.layer_graphs.any():
            return []
        on = np.where(self.layer_graphs, 1, 0)
        return [
            Stream("graph inputs", 4 * self.batch.hidden_bytes, 4, repeats=on),
            Launches("replay", on * REPLAY_OPERATORS),
        ]

    def _pass_seconds(self, blocks: Sequence[Block], more: Sequence[Operation] = ()) -> PassSeconds:
        forward = self._eager(operation for block in blocks for operation in block.forward(self.batch))
        backward = self._eager(operation for block in blocks for operation in block.backward(self.batch))
        again = [
            (operation, self._any(self.table.recomputes, operation.modules))
            for operation in forward
            if operation.modules
        ]
        modules = {module for operation, _ in again for module in operation.modules}
        checkpoints = sum(np.where(self.table.recomputes(module), 1, 0) for module in modules)
        recompute: Parts = {
            LAUNCH: self.timer.issue(np.where(self.whole_iteration, 0, CHECKPOINT_OPERATORS * checkpoints))
        }
        for operation, chosen in again:
            if chosen.any():
                seconds = np.where(chosen, self.seconds.seconds(operation), 0)
                recompute[operation.part] = recompute.get(operation.part, 0) + seconds
        return PassSeconds(
            self.seconds.parts([*forward, *more]), self.seconds.parts([*backward, *more]), recompute
        )

    def _eager(self, operations: Iterable[Operation]) -> list[Operation]:
        """Returns the operations without the launches that a CUDA graph replays."""
        if not (self.layer_graphs | self.whole_iteration).any():
            return list(operations)

        def launched(launches: Launches) -> Launches:
            replayed = self.table.graphs(launches.graph) if launches.graph else self.whole_iteration
            return replace(launches, repeats=np.where(replayed, 0, launches.repeats))

        return [
            launched(operation) if isinstance(operation, Launches) else operation for operation in operations
        ]

    def _layer_bytes(self, layer: Layer) -> LayerBytes:
        batch = self.batch
        saved = [block.saved_tensors(batch) for block in layer]
        kept = [self._kept(block, tensors) for block, tensors in zip(layer, saved, strict=True)]
        moved = [[self._offloaded(tensor) for tensor in tensors if tensor.offload] for tensors in kept]
        whole = [saved_bytes(tensors) for tensors in saved]
        staying = [
            saved_bytes(tensors) - saved_bytes(gone) for tensors, gone in zip(kept, moved, strict=True)
        ]
        graph_inputs = np.where(self.layer_graphs, 2 * batch.hidden_bytes, 0)
        staying[0] = staying[0] + graph_inputs
        forward = [block.forward_peaks(batch) for block in layer]
        backward = [block.backward_peaks(batch) for block in layer]
        every = [tensor for tensors in saved for tensor in tensors]
        every_moved = [tensor for tensors in moved for tensor in tensors]
        return LayerBytes(
            whole=sum(whole),
            kept=sum(staying),
            forward_peak=_layer_peak(forward, whole, whole),
            backward_peak=_layer_peak(backward, whole, staying),
            rebuilt_peak=_layer_peak(backward, whole, whole),
            routed=saved_bytes(tensor for tensor in every if tensor.routed),
            routed_kept=saved_bytes(tensor for tensors in kept for tensor in tensors if tensor.routed)
            - saved_bytes(tensor for tensor in every_moved if tensor.routed),
            layer_offload=_offload(
                [np.where(tensor.size >= MIN_OFFLOADED_BYTES, tensor.size, 0) for tensor in every]
            ),
            module_offload=_offload([tensor.size for tensor in every_moved]),
        )

    def _kept(self, block: Block, tensors: list[SavedTensor]) -> list[SavedTensor]:
        """Returns the tensors that a block still saves under selective recompute."""
        recomputes = self.table.recomputes
        kept = [
            _only(tensor, ~self._any(recomputes, tensor.modules)) if tensor.modules else tensor
            for tensor in tensors
        ]
        return kept + [
            _only(tensor, self._any(recomputes, tensor.modules))
            for tensor in block.checkpoint_inputs(self.batch)
        ]

    def _offloaded(self, tensor: SavedTensor) -> SavedTensor:
        return _only(
            tensor, self.table.offloads(tensor.offload or "") & (tensor.elements >= MIN_OFFLOADED_ELEMENTS)
        )

    @staticmethod
    def _any(covers: Callable[[str], Array], modules: Sequence[str]) -> Array:
        return np.any([covers(module) for module in modules], axis=0)


def _only(tensor: SavedTensor, where: Array) -> SavedTensor:
    return replace(tensor, elements=np.where(where, tensor.elements, 0))


def _offload(sizes: list[Array]) -> Offload:
    pinned = sum(np.where(size, 2 ** np.ceil(np.log2(np.maximum(size, 1))), 0) for size in sizes)
    return Offload(sum(sizes), pinned)


def _layer_peak(peaks: list[list[Peak]], whole: list[Array], kept: list[Array]) -> Array:
    """Returns the most that a layer holds beyond what its blocks keep.

    While a block runs it has all its own tensors, and the blocks after it have none.
    """
    moments = []
    for number, of_block in enumerate(peaks):
        beyond_kept = whole[number] - sum(kept[number:])
        moments += [beyond_kept + peak.temporaries for peak in of_block or [Peak()]]
    return largest(*moments)
