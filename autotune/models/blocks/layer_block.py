"""Describes what a block of a layer declares besides its costs: its place, its rules and its spelling."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from autotune.models.block import Block, MicroBatch, Table
from autotune.models.costs import Array, Sharding
from autotune.models.settings import Setting, settings_of

VARIANT = "experimental_attention_variant"  # Megatron's switch for several kinds of block


class SizeRule(NamedTuple):
    """A limit that a block puts on a knob, which is usually a parallel size."""

    knob: str
    reason: str
    broken: Callable[[Table], Array]  # returns the rows that break the rule


class LayerBlock(Block):
    """A block that layers can contain. A subclass's fields are its shape, under Megatron's names."""

    # An optional block is stored under the key `section`, and Megatron builds it if `switch` is set.
    section: ClassVar[str | None] = None
    switch: ClassVar[str | None] = None
    pattern: ClassVar[str | None] = None  # the name of the `LayerPattern` field that selects its layers
    letter: ClassVar[str | None] = None  # stands for a layer of this block alone in a hybrid's pattern
    replaces: ClassVar[tuple[type[Block], ...]] = ()  # the blocks that its layers do not have
    # The values of the knobs `recompute_modules` and `offload_modules` that act on this block.
    recompute_modules: ClassVar[tuple[str, ...]] = ()
    offload_modules: ClassVar[tuple[str, ...]] = ()
    fusable_norm: ClassVar[bool] = False  # Transformer Engine runs its norm inside its first linear layer

    @abstractmethod
    def size_rules(self) -> list[SizeRule]:
        """Returns what must divide by which parallel size."""

    @abstractmethod
    def narrowed(self, real: Sharding, proxy: Sharding) -> Self:
        """Returns a block of which a `proxy` rank holds as much as a `real` rank holds of this one."""

    def workspace_bytes(self, batch: MicroBatch) -> Array:
        """Returns the size of a buffer that all blocks of this class share."""
        return 0

    def idle_bytes(self, batch: MicroBatch) -> Array:
        """Returns the bytes that the block has freed, but that cannot be reused until the GPU catches up."""
        return 0

    def custom_parts(self) -> list[str]:
        """Names the parts of this block that Megatron's stock layers do not have."""
        return []

    def in_each_layer(self) -> Sequence[Self | None]:
        """Returns the block as each layer has it, with None for a layer without it."""
        return [self if selected else None for selected in self.selected_layers()]

    def selected_layers(self) -> list[bool]:
        """Returns, for each layer, whether the block's pattern selects it."""
        pattern = getattr(self, self.pattern) if self.pattern else None
        count = self.trunk.num_layers
        if not isinstance(pattern, tuple):
            return [pattern is None or self.frequency_selects(number, pattern) for number in range(count)]
        if len(pattern) != count:
            raise ValueError(f"{self.pattern} has {len(pattern)} entries for {count} layers.")
        return list(map(bool, pattern))

    @staticmethod
    def frequency_selects(layer: int, frequency: int) -> bool:
        """Returns whether a pattern that is one number selects a layer. Layers count from 0."""
        return layer % frequency == 0

    def for_layers(self, numbers: Sequence[int]) -> Self:
        """Returns the block with the pattern that it has in a model made of only these layers."""
        if self.pattern is None or getattr(self, self.pattern) is None:
            return self
        selected = self.selected_layers()
        wanted = [selected[number] for number in numbers]
        if isinstance(getattr(self, self.pattern), tuple) or wanted != selected[: len(wanted)]:
            return self.but(**{self.pattern: tuple(map(int, wanted))})
        return self

    @classmethod
    def own_fields(cls) -> list[str]:
        """Returns the fields that this class declares. A subclass of another block inherits the others."""
        inherited = next(base for base in cls.__bases__ if issubclass(base, Block)).model_fields
        return [name for name in cls.model_fields if name not in inherited]

    @classmethod
    def megatron_settings(cls) -> dict[str, Setting]:
        """Returns the type and default of each Megatron setting that this class reads and writes."""
        return settings_of(cls, cls.own_fields())

    def to_megatron(self) -> dict[str, Any]:
        return self.model_dump()

    @classmethod
    def from_megatron(cls, values: Mapping[str, Any]) -> dict[str, Any] | None:
        """Returns the block's own fields, or None if Megatron would not build the block."""
        if cls.switch and not values[cls.switch]:
            return None
        return {name: values[name] for name in cls.own_fields() if name in values}


def tensor_rule(width: int, what: str) -> SizeRule:
    reason = f"Tensor parallelism must divide {what}."
    return SizeRule("tensor_model_parallel_size", reason, lambda table: width % table.tp != 0)


def engine_rule(what: str) -> SizeRule:
    def is_local(table: Table) -> Array:
        local = table.equals("transformer_impl", "local") | table.equals("attention_backend", "local")
        return local | (not table.software.transformer_engine)

    return SizeRule("attention_backend", f"{what} need Transformer Engine.", is_local)


def has_letter(values: Mapping[str, Any], kind: type[LayerBlock]) -> bool:
    """Says whether Megatron's values have a hybrid's pattern with a layer of this kind."""
    return bool(kind.letter and kind.letter in (values["hybrid_layer_pattern"] or ""))


def narrow(width: int, real_ranks: int, proxy_ranks: int) -> int:
    return max(width * proxy_ranks // real_ranks, 1)
