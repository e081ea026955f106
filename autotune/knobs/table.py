"""Many configs of one job as columns, so that rules and predictions run on all of them at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.arrays import Counts, Floats, Mask, Rows, default_bucket_size
from autotune.knobs.config import KNOBS, Config, knob_names
from autotune.knobs.kernels import kernels_of
from autotune.knobs.split import layout_chunks
from autotune.models.block import Kernels
from autotune.models.model import Model


class Column(NamedTuple):
    """A knob's distinct values, and for each row the index of its value."""

    values: tuple[Any, ...]
    codes: NDArray[np.unsignedinteger]

    @classmethod
    def of(cls, rows: Sequence[Any]) -> Column:
        index = {value: code for code, value in enumerate(dict.fromkeys(rows))}
        return cls(tuple(index), np.array([index[row] for row in rows], np.min_scalar_type(len(index))))

    @classmethod
    def concatenate(cls, columns: Sequence[Column]) -> Column:
        values = tuple(dict.fromkeys(value for column in columns for value in column.values))
        if len(values) == 1:
            return cls(values, _zeros(sum(len(column.codes) for column in columns)))
        dtype = np.min_scalar_type(len(values))
        recoded = [np.array([values.index(v) for v in own], dtype).take(codes) for own, codes in columns]
        return cls(values, np.concatenate(recoded))


@lru_cache(maxsize=16)
def _zeros(rows: int) -> NDArray[np.uint8]:
    """Returns the codes of a column with a single value, as a view that takes no memory."""
    return np.broadcast_to(np.uint8(0), rows)


class ConfigTable:
    """A table has a row for each config. It may lack the groups of knobs that its reader does not need."""

    def __init__(self, job: Job, software: Software, columns: dict[str, Column]) -> None:
        self.job: Job = job
        self.model: Model = job.model
        self.software: Software = software
        self.columns = columns
        self._length = next((len(column.codes) for column in columns.values()), 1)
        self._listed: dict[tuple[str, str], Mask] = {}

    @classmethod
    def of(cls, job: Job, software: Software, configs: Sequence[Config]) -> ConfigTable:
        return cls(job, software, {name: Column.of([getattr(c, name) for c in configs]) for name in KNOBS})

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Returns a flag's column as booleans, or a count's column as integers with 0 for null."""
        return self.map(name, lambda value: value if value is not None else 0)

    def map(self, name: str, function: Callable[[Any], Any]) -> NDArray[Any]:
        """Returns `function` of each row's value. It is called once for each distinct value."""
        values, codes = self.columns[name]
        results = np.array([function(value) for value in values])
        return results.take(codes) if len(values) > 1 else results.repeat(len(codes))

    def values(self, name: str, rows: Rows) -> list[Any]:
        values, codes = self.columns[name]
        return [values[code] for code in codes[rows].tolist()]

    def where(self, names: Sequence[str], test: Callable[..., bool]) -> Mask:
        """Returns the rows whose values of these knobs pass `test`, which sees each combination once."""
        first, group = self.groups(names)
        return np.array(list(map(test, *(self.values(name, first) for name in names))), bool)[group]

    def equals(self, name: str, value: Any) -> Mask:
        values, codes = self.columns[name]
        if value not in values or len(values) == 1:
            return np.full(len(codes), value in values)
        return codes == values.index(value)

    def recomputes(self, module: str) -> Mask:
        """Returns the rows whose selective recompute covers `module`."""
        return self._lists("recompute_modules", module)

    def offloads(self, module: str) -> Mask:
        """Returns the rows whose fine-grained offload covers `module`."""
        return self._lists("offload_modules", module)

    def graphs(self, module: str) -> Mask:
        """Returns the rows in which a CUDA graph captures `module`."""
        named = self._lists("cuda_graph_modules", module) | self.equals("cuda_graph_modules", None)
        return named & ~self.equals("cuda_graph_impl", "none")

    def _lists(self, name: str, module: str) -> Mask:
        if (name, module) not in self._listed:
            self._listed[name, module] = self.map(name, lambda modules: module in (modules or ()))
        return self._listed[name, module]

    def groups(self, names: Iterable[str]) -> tuple[Rows, Rows]:
        """Groups the rows by these knobs. Returns each group's first row, and each row's group number."""
        key, settings = np.zeros(len(self), np.int64), 1
        for name in names:
            values, codes = self.columns[name]
            if len(values) > 1:
                if settings * len(values) >= 2**62:
                    key, settings = np.unique(key, return_inverse=True)[1], len(self)
                key, settings = key * len(values) + codes, settings * len(values)
        if settings == 1:
            return np.arange(min(len(self), 1)), key
        return np.unique(key, return_index=True, return_inverse=True)[1:]

    @cached_property
    def kernel_groups(self) -> list[tuple[Kernels, Rows]]:
        """Each distinct choice of kernels, with the rows that run it."""
        first, group = self.groups(knob_names("kernels"))
        return [
            (kernels_of(self.config(row), self.job, self.software), np.flatnonzero(group == number))
            for number, row in enumerate(first)
        ]

    def runs(self, test: Callable[[Kernels], bool]) -> Mask:
        """Returns the rows whose kernels pass the test."""
        passed = np.zeros(len(self), bool)
        for kernels, rows in self.kernel_groups:
            passed[rows] = test(kernels)
        return passed

    @cached_property
    def full_precision(self) -> Mask:
        exact = np.ones(len(self), bool)
        for name in self.columns:
            if KNOBS[name].numerics == "lower precision":
                exact &= self.equals(name, KNOBS[name].default)
        return exact

    def only(self, names: Iterable[str]) -> ConfigTable:
        return ConfigTable(self.job, self.software, {name: self.columns[name] for name in names})

    def with_column(self, name: str, values: tuple[Any, ...], codes: NDArray[Any]) -> ConfigTable:
        column = Column(
            values, codes.astype(np.min_scalar_type(len(values))) if len(values) > 1 else _zeros(len(codes))
        )
        return ConfigTable(self.job, self.software, self.columns | {name: column})

    def without_unused(self, name: str) -> ConfigTable:
        """Returns the table without those values of a knob that no row has."""
        values, codes = self.columns[name]
        used = np.bincount(codes, minlength=len(values)) > 0
        if used.all() or not len(codes):
            return self
        return self.with_column(name, tuple(compress(values, used)), (np.cumsum(used) - 1)[codes])

    def beside(self, other: ConfigTable) -> ConfigTable:
        """Returns the table with the columns of `other` added, row by row."""
        return ConfigTable(self.job, self.software, self.columns | other.columns)

    @classmethod
    def concatenate(cls, tables: Sequence[ConfigTable]) -> ConfigTable:
        first = tables[0]
        columns = {name: Column.concatenate([t.columns[name] for t in tables]) for name in first.columns}
        return cls(first.job, first.software, columns)

    def take(self, rows: slice | NDArray[Any]) -> ConfigTable:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        elif np.asarray(rows).dtype == bool:
            rows = np.flatnonzero(rows)
        zeros = _zeros(len(rows))
        columns = {
            name: Column(values, codes.take(rows) if len(values) > 1 else zeros)
            for name, (values, codes) in self.columns.items()
        }
        return ConfigTable(self.job, self.software, columns)

    def chunks(self, size: int) -> Iterator[ConfigTable]:
        if 0 < len(self) <= size:  # Taking it whole would lose its cached columns.
            return iter([self])
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def config(self, row: int | np.integer) -> Config:
        return Config(**{name: values[codes[row]] for name, (values, codes) in self.columns.items()})

    def find(self, config: Config) -> int | None:
        """Returns the row that holds `config`, if there is one."""
        rows: Any = slice(None)
        for name, (values, codes) in self.columns.items():
            if getattr(config, name) not in values:
                return None
            same = codes[rows] == values.index(getattr(config, name))
            rows = np.flatnonzero(same) if isinstance(rows, slice) else rows[same]
        return int(rows[0]) if len(rows) else None

    @cached_property
    def tp(self) -> Counts:
        return self["tensor_model_parallel_size"]

    @cached_property
    def pp(self) -> Counts:
        return self["pipeline_model_parallel_size"]

    @cached_property
    def vpp(self) -> Counts:
        """The number of model chunks per pipeline stage, which is 1 without interleaving."""
        return self.map("virtual_pipeline_model_parallel_size", lambda size: size or 1)

    @cached_property
    def cp(self) -> Counts:
        return self["context_parallel_size"]

    @cached_property
    def ep(self) -> Counts:
        return self["expert_model_parallel_size"]

    @cached_property
    def expert_tp(self) -> Counts:
        own = self["expert_tensor_parallel_size"]
        return np.where(own > 0, own, self.tp)

    @cached_property
    def dp(self) -> Counts:
        return np.maximum(self.job.gpus // (self.tp * self.pp * self.cp), 1)

    @cached_property
    def mbs(self) -> Counts:
        return self["micro_batch_size"]

    @cached_property
    def micro_batches(self) -> Counts:
        return self.job.global_batch_size // (self.mbs * self.dp)

    @cached_property
    def replicas(self) -> Counts:
        """The number of ranks that hold the same weights."""
        return self.dp * self.cp

    @cached_property
    def expert_replicas(self) -> Counts:
        """The number of ranks that hold the same experts."""
        if self.model.moe is None:
            return self.replicas
        return np.maximum(self.job.gpus // (self.pp * self.ep * self.expert_tp), 1)

    @cached_property
    def recompute_level(self) -> Counts:
        """The level is 0 without recompute, 1 for selective recompute and 2 for full recompute."""
        return self.map("recompute_granularity", (None, "selective", "full").index)

    @cached_property
    def shards_weights(self) -> Mask:
        return self["use_megatron_fsdp"] & self.equals(
            "data_parallel_sharding_strategy", "optim_grads_params"
        )

    @cached_property
    def shards_gradients(self) -> Mask:
        return self.shards_weights | self.equals("data_parallel_sharding_strategy", "optim_grads")

    @cached_property
    def all_to_all_ranks(self) -> Counts:
        """The number of context-parallel ranks that exchange attention heads in one all-to-all."""
        first_level = self.map("hierarchical_context_parallel_sizes", lambda sizes: sizes[0] if sizes else 1)
        kinds = [self.equals("cp_comm_type", "a2a"), self.equals("cp_comm_type", "a2a+p2p")]
        return np.select(kinds, [self.cp, first_level], 1)

    @cached_property
    def ring_ranks(self) -> Floats:
        """The number of context-parallel ranks that pass keys and values round one ring."""
        return np.where(self.equals("cp_comm_type", "all_gather"), 1, self.cp / self.all_to_all_ranks)

    @cached_property
    def microbatch_group_size(self) -> Counts:
        size = self["microbatch_group_size_per_vp_stage"]
        return np.where(size > 0, size, self.pp)

    @cached_property
    def own_end_layers(self) -> NDArray[np.int64]:
        """The layer counts that are set for the first stage and for the last, or 0 where none is set."""
        return np.stack([self[f"num_layers_in_{end}_pipeline_stage"] for end in ("first", "last")])

    @cached_property
    def counted_ends(self) -> NDArray[np.int64]:
        """Has a row for the embedding and one for the loss, with 1 where it counts as a layer."""
        ends = [self[f"account_for_{end}_in_pipeline_split"] for end in ("embedding", "loss")]
        return np.stack(ends).astype(np.int64)

    @cached_property
    def shared_split(self) -> tuple[Counts, Counts]:
        """The number of layers that are split evenly, and the number of stages that share them."""
        layers = self.model.num_layers + self.counted_ends.sum(0) - self.own_end_layers.sum(0)
        return layers, self.pp - np.count_nonzero(self.own_end_layers, axis=0)

    @cached_property
    def even_layers(self) -> Counts:
        """The number of layers in an evenly split stage, with an embedding or loss that counts as one."""
        layers, stages = self.shared_split
        return layers // np.maximum(stages, 1)

    @cached_property
    def chunk_layers(self) -> Counts:
        """The number of layers in the largest model chunk."""
        even = np.maximum(self.even_layers, self.own_end_layers.max(0)) // self.vpp
        return self._by_layout(max, even)

    @cached_property
    def common_chunk_layers(self) -> Counts:
        """The largest number that divides the layers of every model chunk."""
        common = np.gcd(np.gcd.reduce(self.own_end_layers), self.even_layers) // self.vpp
        return self._by_layout(lambda sizes: math.gcd(*sizes), np.where(self.counted_ends.any(0), 1, common))

    def _by_layout(self, of_sizes: Callable[[list[int]], int], otherwise: Counts) -> Counts:
        def of_layout(layout: str | None) -> int:
            return of_sizes([chunk.count("t") for chunk in layout_chunks(layout)]) if layout else 0

        own = self.map("pipeline_model_parallel_layout", of_layout)
        return np.where(own > 0, own, otherwise)

    @cached_property
    def bucket_size(self) -> Counts:
        return np.where(self["bucket_size"] > 0, self["bucket_size"], default_bucket_size(self.replicas))
