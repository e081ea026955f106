"""Describes what the blocks cost for one micro batch, whatever stage they are on.

Only a few knobs change that, so it is computed once for each setting of those, and copied to the rows.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from autotune.knobs.arrays import Rows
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
from autotune.predictor.lora import as_trained
from autotune.predictor.pipeline import Parts

# The smallest tensor that Transformer Engine offloads, and the smallest that Megatron's own offloader does.
MIN_OFFLOADED_BYTES, MIN_OFFLOADED_ELEMENTS = 2 * 256 * 1024, 2**20
CHECKPOINT_OPERATORS = 4  # a checkpoint saves the random state, and starts a backward pass of its own
REPLAY_OPERATORS = 3  # a layer's CUDA graph has its inputs copied in, and is launched


class PassSeconds(NamedTuple):
    forward: Parts
    backward: Parts
    recompute: Parts  # what selective recompute runs again


class LayerBytes(NamedTuple):
    """The activation memory of a layer, or of one of its blocks."""

    whole: Array  # what the layer saves while it runs
    kept: Array  # what stays on the GPU after selective recompute and fine-grained offload
    # The most that it holds beyond `whole` in its forward pass, beyond `kept` in its backward pass, and
    # beyond `whole` in a backward pass after full recompute.
    forward_peak: Array
    backward_peak: Array
    rebuilt_peak: Array
    routed: Array  # the part of `whole` that grows with the tokens of the rank's experts
    routed_kept: Array
    # The bytes that offloading the whole layer copies and pins, and the same for fine-grained offload.
    layer_offload: Array
    layer_pinned: Array
    module_offload: Array
    module_pinned: Array


class BlockCosts(NamedTuple):
    layer_bytes: list[LayerBytes]  # The lists have an entry for each distinct layer.
    layer_seconds: list[PassSeconds]
    embedding: PassSeconds
    head: PassSeconds
    next_token_input: PassSeconds
    idle_bytes: list[Array]
    workspace_bytes: Array


def layer_cases(table: ConfigTable) -> tuple[Rows, Rows]:
    """Groups the rows by the knobs that change what a layer costs."""
    return table.groups(name for name in table.columns if KNOBS[name].within_layer)


def block_costs(table: ConfigTable, kernels: Kernels, timer: KernelTimer) -> BlockCosts:
    rows, case_of = layer_cases(table)
    # A block that wrongly reads another knob then fails, and does not get the value of an arbitrary row.
    cases = table.only(name for name in table.columns if KNOBS[name].within_layer).take(rows)
    return _copied(_Cases(cases, kernels, timer).costs(), case_of)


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
        # Several kinds of layer can have the same block, which is then priced only once.
        model = self.model
        self.mtp_blocks = [model.next_token_input] if model.mtp_num_layers else []
        blocks = (model.embedding, *model.blocks, model.head, *self.mtp_blocks)
        run = {block: as_trained(block, table.job) for block in blocks}
        self.forward = {block: self._eager(run[block].forward(self.batch)) for block in blocks}
        self.backward = {block: self._eager(run[block].backward(self.batch)) for block in blocks}
        self.block_bytes = {block: self._block_bytes(run[block]) for block in model.blocks}

    def costs(self) -> BlockCosts:
        model, kinds = self.model, self.model.distinct_layers
        return BlockCosts(
            [self._layer_bytes(layer) for layer in kinds],
            [self._pass_seconds(layer, self._replay()) for layer in kinds],
            self._pass_seconds([model.embedding]),
            self._pass_seconds([model.head]),
            self._pass_seconds(self.mtp_blocks),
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
        forward = [operation for block in blocks for operation in self.forward[block]]
        backward = [operation for block in blocks for operation in self.backward[block]]
        again = [(op, self._recomputed(op.modules)) for op in forward if op.modules]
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
        first, *others = (self.block_bytes[block] for block in layer)
        # A layer's graph has its own buffers for the input and the output. The layer saves the first anyway.
        inputs = np.where(self.layer_graphs, self.batch.hidden_bytes, 0)
        first = first._replace(kept=first.kept + inputs, backward_peak=first.backward_peak - inputs)
        return reduce(_followed_by, others, first)

    def _block_bytes(self, block: Block) -> LayerBytes:
        saved = block.saved_tensors(self.batch)
        kept = [_only(t, ~self._recomputed(t.modules)) if t.modules else t for t in saved]
        kept += [_only(t, self._recomputed(t.modules)) for t in block.checkpoint_inputs(self.batch)]
        moved = [
            _only(tensor, self.table.offloads(tensor.offload) & (tensor.elements >= MIN_OFFLOADED_ELEMENTS))
            for tensor in kept
            if tensor.offload
        ]
        whole, staying = saved_bytes(saved), saved_bytes(kept) - saved_bytes(moved)
        large = [np.where(tensor.size >= MIN_OFFLOADED_BYTES, tensor.size, 0) for tensor in saved]
        gradients = _most(block.backward_peaks(self.batch))
        return LayerBytes(
            whole=whole,
            kept=staying,
            forward_peak=_most(block.forward_peaks(self.batch)),
            backward_peak=gradients + whole - staying,
            rebuilt_peak=gradients,
            routed=saved_bytes(t for t in saved if t.routed),
            routed_kept=saved_bytes(t for t in kept if t.routed) - saved_bytes(t for t in moved if t.routed),
            layer_offload=sum(large),
            layer_pinned=_pinned(large),
            module_offload=saved_bytes(moved),
            module_pinned=_pinned([tensor.size for tensor in moved]),
        )

    def _recomputed(self, modules: Sequence[str]) -> Array:
        return reduce(np.logical_or, map(self.table.recomputes, modules))


def _only(tensor: SavedTensor, where: Array) -> SavedTensor:
    return replace(tensor, elements=np.where(where, tensor.elements, 0))


def _pinned(sizes: list[Array]) -> Array:
    """PyTorch rounds each pinned block up to a power of two."""
    return sum(np.where(size, 2 ** np.ceil(np.log2(np.maximum(size, 1))), 0) for size in sizes)


def _most(peaks: list[Peak]) -> Array:
    return largest(*(peak.temporaries for peak in peaks or [Peak()]))


def _followed_by(first: LayerBytes, second: LayerBytes) -> LayerBytes:
    """Joins the bytes of two blocks. While the first one runs, the second holds no activations."""
    return LayerBytes(*(one + other for one, other in zip(first, second, strict=True)))._replace(
        forward_peak=np.maximum(first.forward_peak - second.whole, second.forward_peak),
        backward_peak=np.maximum(first.backward_peak - second.kept, second.backward_peak),
        rebuilt_peak=np.maximum(first.rebuilt_peak - second.whole, second.rebuilt_peak),
    )
