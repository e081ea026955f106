"""Counts what a rank of each stage holds. An array has a row per stage and a column per config."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from autotune.job.job import MAX_GPUS
from autotune.knobs.arrays import Floats
from autotune.knobs.split import SPLIT_KNOBS, model_chunks
from autotune.knobs.table import ConfigTable
from autotune.models.costs import Array, Parameter, Sharding, largest
from autotune.models.model import Model

Parts = dict[str, Array]
# In place of a stage's number, MIDDLE stands for the middle stage with the most layers, and MIDDLE - 1 - n
# for the one that has the most of the model's nth distinct layer.
MIDDLE = -1


def total(parts: Parts) -> Array:
    return sum(parts.values())


def costliest_stages(model: Model) -> tuple[int, ...]:
    """Returns the few stages that include the slowest one and the one that needs the most memory.

    Each stage holds fewer micro batches than the one before, so few of the middle ones matter. A layer with
    fewer parameters than the largest may still keep more activations, so the stage with most of those counts.
    """
    sizes = [sum(block.parameter_count() for block in layer) for layer in model.distinct_layers]
    if model.mixes_layers:  # Its stages have about the same cost, so the second holds the most activations.
        return 0, 1, MIDDLE, MIDDLE - 1 - sizes.index(max(sizes)), MAX_GPUS
    smaller = [MIDDLE - 1 - kind for kind, size in enumerate(sizes) if size < max(sizes)]
    return 0, MIDDLE, *smaller, MAX_GPUS


class _Layers(NamedTuple):
    """Holds what `_stage_contents` needs to know of a model, in a form that is quick to hash."""

    kinds: tuple[int, ...]
    mtp_num_layers: int
    mtp_kinds: tuple[int, ...]  # the layers of one depth
    by_flops: bool  # whether the middle stages are ranked by their FLOPs, and not by their number of layers
    parameters: tuple[float, ...]  # Both have an entry for each distinct layer.
    flops: tuple[float, ...]


class _Contents(NamedTuple):
    """Holds what some stages hold under one split. The last axis of each array is the stage."""

    number: Floats
    depths: Floats  # the number of multi-token prediction layers
    chunk_starts: Floats  # the first layer of the stage's first model chunk, and that of its last chunk
    # These have a row for each distinct layer, and include the layers of multi-token prediction.
    layers: Floats
    last_chunk_layers: Floats
    largest_chunk_layers: Floats  # the largest of the chunks before the last


@lru_cache(maxsize=2**12)
def _stage_contents(model: _Layers, numbers: tuple[int, ...], pp: int, *split: Array) -> _Contents:
    chunks = model_chunks(len(model.kinds), model.mtp_num_layers, pp, *split)
    layers, depths = np.zeros((len(chunks), len(model.parameters))), np.zeros(pp)
    start, starts = 0, []
    for number, chunk in enumerate(chunks):
        size, depth = chunk.count("t"), chunk.count("m")
        kinds = model.kinds[start : start + size] + model.mtp_kinds * depth
        layers[number] = [kinds.count(kind) for kind in range(len(model.parameters))]
        depths[number % pp] += depth
        starts.append(start)
        start += size
    by_chunk = layers.reshape(-1, pp, len(model.parameters))
    by_stage = by_chunk.sum(0)

    def bulk(counts: Floats) -> Floats:
        """Ranks stages or chunks by their number of layers, and then by their parameters."""
        return counts.sum(-1) + counts @ model.parameters / (by_stage.sum(0) @ model.parameters + 1)

    # Of the bulkiest middle stages, the earliest needs the most memory, and the one with the most FLOPs is
    # the slowest. MIDDLE gets the place of the one and the layers of the other.
    middle = np.arange(1, pp - 1) if pp > 2 else np.array([pp - 1])
    bulks = by_stage[middle] @ model.flops if model.by_flops else bulk(by_stage[middle])
    bulkiest = middle[bulks == bulks.max()]
    slowest = bulkiest[(by_stage[bulkiest] @ model.flops).argmax()]
    chosen = [slowest, *middle[by_stage[middle].argmax(0)]]
    stages = [chosen[MIDDLE - number] if number < 0 else min(number, pp - 1) for number in numbers]
    places = [
        bulkiest[0] if number == MIDDLE else stage for number, stage in zip(numbers, stages, strict=True)
    ]
    largest_chunk = bulk(by_chunk[: max(len(by_chunk) - 1, 1)]).argmax(0)
    return _Contents(
        np.array(places, float),
        depths[places],
        np.array([starts[:pp], starts[-pp:]])[:, stages],
        by_stage[stages].T,
        by_chunk[-1, stages].T,
        by_chunk[largest_chunk[stages], stages].T,
    )


class Stages:
    """Some stages of configs that run the same kernels. A number past the last stage means the last."""

    def __init__(self, table: ConfigTable, numbers: Sequence[int]) -> None:
        self.table, self.job, self.model = table, table.job, table.model
        ((self.kernels, _),) = table.kernel_groups
        self.tp, self.pp, self.vpp, self.cp = table.tp, table.pp, table.vpp, table.cp
        self.sharding = Sharding(table.tp, table.ep, table.expert_tp)
        self.replicas, self.kinds = table.replicas, self.model.distinct_layers

        self._model_layers = _Layers(
            self.model.kind_of_layer,
            self.model.mtp_num_layers,
            self.model.kind_of_mtp_layer,
            self.model.mixes_layers,
            tuple(sum(block.parameter_count() for block in layer) for layer in self.kinds),
            tuple(sum(block.forward_flops(self.job.seq_length) for block in layer) for layer in self.kinds),
        )
        rows, self._split_of = table.groups(SPLIT_KNOBS)
        splits = zip(*(table.values(name, rows) for name in SPLIT_KNOBS), strict=True)
        self._contents = [_stage_contents(self._model_layers, tuple(numbers), *split) for split in splits]
        self.number, self.depths = self.each_config("number"), self.each_config("depths")
        self.first, self.last = self.number == 0, self.number == self.pp - 1
        self.kind_layers = self.each_config("layers")  # how many of each distinct layer a stage has
        self.layers = self.kind_layers.sum(0)

        # A stride is the distance between neighbouring ranks of a group.
        stages_first = table["use_tp_pp_dp_mapping"]
        self.stage_stride = self.tp * np.where(stages_first, self.cp, self.replicas)
        self.replica_stride = self.tp * np.where(stages_first, self.pp, 1)

    def each_config(self, field: str) -> Floats:
        """Returns a field of `_Contents`, with a further axis for the configs."""
        by_split = np.stack([getattr(contents, field) for contents in self._contents], axis=-1)
        return by_split.take(self._split_of, axis=-1)

    @cached_property
    def chunk_layers(self) -> Array:
        """The mean number of layers in a stage's model chunks."""
        return self.layers / self.vpp

    def sum_layers(self, amounts: Sequence[Array]) -> Array:
        """Takes an amount for each distinct layer, and returns its sum over each stage's layers."""
        return sum(count * amount for count, amount in zip(self.kind_layers, amounts, strict=True))

    def max_layers(self, amounts: Sequence[Array]) -> Array:
        """Returns the largest of the amounts among each stage's layers, or among all if it has no layer."""
        if len(amounts) == 1:
            return amounts[0]
        held = (self.kind_layers > 0) | (self.layers == 0)
        return largest(*(np.where(has, amount, 0) for has, amount in zip(held, amounts, strict=True)))

    @cached_property
    def mtp_copies(self) -> Array:
        """The depths of multi-token prediction on each stage that have weights of their own."""
        return np.minimum(self.depths, self.model.mtp_copies)

    @cached_property
    def kind_weights(self) -> Array:
        """It is like `kind_layers`, but counts the layers that share their weights only once."""
        if not self.model.mtp_use_repeated_layer:
            return self.kind_layers
        repeats = [self.model.kind_of_mtp_layer.count(kind) for kind in range(len(self.kinds))]
        return self.kind_layers - np.multiply.outer(repeats, self.depths - self.mtp_copies)

    @cached_property
    def layer_parameters(self) -> list[tuple[list[Parameter], Array]]:
        """The parameters of each block of the layers, and how many such blocks each stage has.

        Blocks with equal parameters share an entry, as attention with and without a window does.
        """
        entries: dict[tuple[Parameter, ...], tuple[list[Parameter], Array]] = {}
        for layer, count in zip(self.kinds, self.kind_weights, strict=True):
            for block in layer:
                whole = tuple(block.parameters(Sharding()))
                parameters, earlier = entries.get(whole) or (block.parameters(self.sharding), 0)
                entries[whole] = parameters, earlier + count
        return list(entries.values())

    @cached_property
    def output_layer(self) -> Parameter:
        """The output layer's weight, which has the same size as the word embedding."""
        return self.model.head.output_layer(self.tp)


class Updates(Stages):
    """Stages, with the buffers that the optimizer step works on."""

    def __init__(self, table: ConfigTable, numbers: Sequence[int]) -> None:
        super().__init__(table, numbers)
        self.gradient_bytes = np.where(table["grad_reduce_in_fp32"], 4, 2)
        self.expert_replicas = table.expert_replicas
        self.expert_stride = table.ep * table.expert_tp * self.replica_stride / self.tp
        # The number of ranks over which the optimizer's state is sharded.
        sharded = table["use_distributed_optimizer"] & ~table.equals(
            "data_parallel_sharding_strategy", "no_shard"
        )
        self.shards, self.expert_shards = (
            np.where(sharded, np.maximum(ranks // table["num_distributed_optimizer_instances"], 1), 1)
            for ranks in (self.replicas, self.expert_replicas)
        )
        # Megatron splits only the first chunk of the first stage into buckets.
        self.bucketed = table["overlap_grad_reduce"] & self.first
        self.gathers_quantized = table["fp8_param_gather"] | table["fp4_param_gather"]

    @cached_property
    def has_embedding(self) -> Array:
        """A stage with multi-token prediction has its own copy of the embedding."""
        return self.first | (self.depths > 0)

    @cached_property
    def end_parameters(self) -> list[tuple[list[Parameter], Array]]:
        """The parameters of the embedding and of the head, each with the stages that have it."""
        ends = ((self.model.embedding, self.has_embedding), (self.model.head, self.last))
        return [(block.parameters(self.sharding), stages) for block, stages in ends]

    @cached_property
    def _parameters(self) -> list[tuple[list[Parameter], Array]]:
        parameters = self.end_parameters + self.layer_parameters
        if self.model.mtp_num_layers:
            parameters.append((self.model.next_token_input.parameters(self.sharding), self.mtp_copies))
        return parameters

    def sum_parameters(self, measure: Callable[[Parameter], Array]) -> Array:
        """Returns the sum of `measure` over each stage's parameters."""
        amount = sum(count * sum(map(measure, parameters)) for parameters, count in self._parameters)
        if self.model.share_embeddings_and_output_weights:  # A stage with the embedding needs no second copy.
            amount = amount - np.where(self.last & self.has_embedding, measure(self.output_layer), 0)
        return amount

    @cached_property
    def layer_matrices(self) -> list[list[Parameter]]:
        """The matrices of each distinct layer."""
        return [
            [matrix for block in layer for matrix in block.matrices(self.sharding)] for layer in self.kinds
        ]

    @cached_property
    def layer_matrix_sizes(self) -> list[Array]:
        """The number of elements in the matrices of each distinct layer."""
        return [sum(matrix.size for matrix in matrices) for matrices in self.layer_matrices]

    @cached_property
    def mean_matrix_size(self) -> Array:
        """The mean size of a matrix in the layer with the most parameters, which fills the most buckets."""
        kind = int(np.argmax(self._model_layers.parameters))
        return self.layer_matrix_sizes[kind] / sum(matrix.copies for matrix in self.layer_matrices[kind])

    @cached_property
    def largest_matrix_size(self) -> Array:
        return self.max_layers(
            [largest(0, *(m.outputs * m.inputs for m in own)) for own in self.layer_matrices]
        )

    def shards_of(self, parameter: Parameter) -> Array:
        return self.expert_shards if parameter.expert else self.shards

    @cached_property
    def expert_parameters(self) -> Array:
        return self.sum_parameters(lambda p: p.size if p.expert else 0) if self.model.moe else 0


class Passes(Stages):
    """Stages, with the micro batches that pass through them."""

    def __init__(self, table: ConfigTable, numbers: Sequence[int]) -> None:
        super().__init__(table, numbers)
        self.micro_batches = np.maximum(table.micro_batches, 1)
        self.offloaded = table["cpu_offloading_num_layers"]
        self.overlaps_experts = table["overlap_moe_expert_parallel_comm"]

    def recomputed(self, chunk_layers: Array) -> tuple[Array, Array]:
        """Returns how many of a chunk's layers full recompute covers, and how many share one checkpoint."""
        table = self.table
        count = np.minimum(table["recompute_num_layers"], chunk_layers)
        block, uniform = (
            table.equals("recompute_method", "block"),
            table.equals("recompute_method", "uniform"),
        )
        return np.where(uniform, chunk_layers, count), np.where(block, np.minimum(count, 1), count)

    @cached_property
    def in_flight(self) -> Array:
        """The most forward passes, each through one model chunk, that wait for their backward pass."""
        later = self.pp - 1 - self.number
        warm_up = np.where(self.vpp > 1, 2 * later + (self.vpp - 1) * self.table.microbatch_group_size, later)
        return np.minimum(warm_up + 1, self.micro_batches * self.vpp)

    @cached_property
    def layers_in_flight(self) -> Array:
        """Returns how many layers of each kind hold activations at the peak.

        With interleaving, a whole group of micro batches has passed through each chunk but the last. The rest
        are in the last chunk, and any beyond a group are in each of the other chunks in turn.
        """
        group = np.minimum(self.table.microbatch_group_size, self.micro_batches)
        rest = self.in_flight - (self.vpp - 1) * group
        in_last = np.minimum(rest, group)
        last_chunk, largest_chunk = (
            self.each_config("last_chunk_layers"),
            self.each_config("largest_chunk_layers"),
        )
        return (
            group * (self.kind_layers - last_chunk) + in_last * last_chunk + (rest - in_last) * largest_chunk
        )
