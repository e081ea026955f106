"""A model as a list of layers, each a tuple of blocks.

Files store a model the way Megatron spells one: flat values, with patterns that say which layers have which
block. Reading builds the layers from those values, and writing collects the values from the blocks.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pydantic import Field, SerializationInfo, model_serializer, model_validator

from autotune.models import megatron
from autotune.models.block import Block
from autotune.models.blocks.experts import Experts
from autotune.models.blocks.latent_attention import LatentAttention
from autotune.models.blocks.layer_block import LayerBlock
from autotune.models.blocks.registry import BLOCKS
from autotune.models.blocks.sparse_attention import SparseAttention
from autotune.models.details import Details
from autotune.models.embedding import Embedding, Head, NextTokenInput
from autotune.models.trunk import Trunk
from autotune.schema import known_keys

Layer = tuple[LayerBlock, ...]  # in the order of the forward pass
Kind = TypeVar("Kind", bound=LayerBlock)
_BLOCK_KEYS = [key for kind in BLOCKS for key in ([kind.section] if kind.section else kind.own_fields())]
STORED_KEYS = ("name", *Trunk.model_fields, *_BLOCK_KEYS, "details")


class Model(Trunk):
    name: str
    details: Details = Details()
    layers: tuple[Layer, ...] = Field(exclude=True, repr=False)
    # The layers of one depth of multi-token prediction. Except in a hybrid, it has one like the model's last.
    mtp_layers: tuple[Layer, ...] = Field(exclude=True, repr=False)
    # Blocks that the settings describe but no layer has, such as Mixtral's dense MLP. They cost nothing, and
    # are kept so that the model is written as it was read.
    unused: tuple[LayerBlock, ...] = Field(exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        stored = known_keys(data, STORED_KEYS)
        trunk = Trunk.model_validate({key: stored[key] for key in Trunk.model_fields if key in stored})
        blocks = [block for kind in BLOCKS if (block := _read_block(kind, trunk, stored))]
        layers, mtp_layers = _layers(trunk, blocks)
        used = {block for layer in (*layers, *mtp_layers) for block in layer}
        unused = tuple(block for block in blocks if block not in used)
        rest = {key: value for key, value in stored.items() if key not in _BLOCK_KEYS}
        return rest | {"layers": layers, "mtp_layers": mtp_layers, "unused": unused}

    @model_serializer(mode="wrap")
    def _write(self, dump: Callable[[Self], dict[str, Any]], info: SerializationInfo) -> dict[str, Any]:
        stored = dump(self) | _write_blocks([*self.unused, *self.blocks], info.exclude_defaults)
        # Even empty details are written, because a job without them is read as one that did not record them.
        stored["details"] = self.details.model_dump(exclude_defaults=True)
        wanted = [key for key in STORED_KEYS if key in stored and key not in (info.exclude or ())]
        return {key: stored[key] for key in wanted if info.include is None or key in info.include}

    if not TYPE_CHECKING:  # Our own code must ask the blocks, and the type checker holds it to that.

        def __getattr__(self, key: str) -> Any:
            """Makes the blocks' stored keys attributes too, as every key of a best.yaml is."""
            if key not in _BLOCK_KEYS:
                raise AttributeError(f"A model has no attribute '{key}'.")
            in_section = [block for block in self.blocks if block.section == key]
            return in_section[0] if in_section else self.model_dump().get(key)

    def __hash__(self) -> int:
        """Caches are keyed by the model, and hashing every layer would take longer than they save."""
        return hash((self.name, self.num_layers, self.hidden_size))

    def but(self, **changes: Any) -> Self:
        """Returns the model with some of its stored keys changed, and its layers built again."""
        return self.parse(self.model_dump() | changes)

    def with_blocks(self, change: Callable[[LayerBlock], LayerBlock], **changes: Any) -> Self:
        """Returns the model with `change` applied to every block."""
        return self.but(**_write_blocks(map(change, [*self.unused, *self.blocks])), **changes)

    def with_layers(self, numbers: Sequence[int]) -> Self:
        """Returns a model made of these layers of this one, counted from 0."""
        changes: dict[str, Any] = {"num_layers": len(numbers)}
        if letters := self.hybrid_layer_pattern:
            changes["hybrid_layer_pattern"] = "".join(letters[number] for number in numbers)
        if freq := self.details.no_rope_freq:
            lacks = [freq[n] if isinstance(freq, tuple) else int((n + 1) % freq == 0) for n in numbers]
            changes["details"] = self.details.but(no_rope_freq=tuple(lacks))
        return self.with_blocks(lambda block: block.for_layers(numbers), **changes)

    def at_length(self, seq_length: int) -> Self:
        """Returns the model without a sliding window that covers the whole sequence."""
        window = self.model_dump()["window_size"]
        if window and window + 1 >= seq_length:
            return self.but(window_size=None, window_attn_skip_freq=None)
        return self

    def to_megatron(self) -> dict[str, Any]:
        """Returns the model as typed values, under the keys of `megatron.MEGATRON_SETTINGS`."""
        of_blocks = _merged(block.to_megatron() for block in (*self.unused, *self.blocks))
        return megatron.to_megatron(self, self.details, of_blocks)

    @classmethod
    def from_megatron(cls, values: Mapping[str, Any], **rest: Any) -> Self:
        """Returns the model that Megatron builds from `values`. An absent value has Megatron-LM's default.

        `rest` has the stored keys that Megatron has no setting for, among them `name` and `family`.
        """
        stored = megatron.from_megatron(values)
        return cls.parse(stored | rest | {"details": stored["details"] | rest.get("details", {})})

    @cached_property
    def distinct_layers(self) -> tuple[Layer, ...]:
        return tuple(dict.fromkeys((*self.layers, *self.mtp_layers)))

    @cached_property
    def kind_of_layer(self) -> tuple[int, ...]:
        """Gives each layer's index in `distinct_layers`."""
        return tuple(map(self.distinct_layers.index, self.layers))

    @cached_property
    def kind_of_mtp_layer(self) -> tuple[int, ...]:
        return tuple(map(self.distinct_layers.index, self.mtp_layers))

    @cached_property
    def mixes_layers(self) -> bool:
        """Says whether layers of very different cost take turns, as Mamba's and attention's do."""
        return bool(self.hybrid) or len({type(layer[0]) for layer in self.distinct_layers}) > 1

    @cached_property
    def chunk_starts(self) -> tuple[bool, ...]:
        """Says whether a model chunk can start at each layer. An indexer's choices cannot leave its chunk."""
        allowed = [True]
        for layer in reversed(self.layers):
            own = [block.has_indexer for block in layer if isinstance(block, SparseAttention)]
            allowed.append(own[0] if own else allowed[-1])
        return tuple(reversed(allowed))

    @cached_property
    def blocks(self) -> tuple[LayerBlock, ...]:
        """The distinct blocks of the layers."""
        return tuple(dict.fromkeys(block for layer in self.distinct_layers for block in layer))

    def blocks_of(self, kind: type[Kind]) -> list[Kind]:
        return [block for block in self.blocks if isinstance(block, kind)]

    @cached_property
    def moe(self) -> Experts | None:
        return next(iter(self.blocks_of(Experts)), None)

    @cached_property
    def mla(self) -> LatentAttention | None:
        return next(iter(self.blocks_of(LatentAttention)), None)

    @property
    def embedding(self) -> Embedding:
        return Embedding(trunk=self)

    @property
    def head(self) -> Head:
        return Head(trunk=self)

    @property
    def next_token_input(self) -> NextTokenInput:
        return NextTokenInput(trunk=self)

    @property
    def own_layer_spec(self) -> str | None:
        """Names the parts of this model that Megatron's stock layers do not have, if there are any."""
        parts = {
            "norms after attention and the MLP": self.norm_placement != "before",
            "norms without weights": not self.norm_weights,
            **{part: True for block in self.blocks for part in block.custom_parts()},
        }
        return " and ".join(part for part, needed in parts.items() if needed) or None

    @property
    def unexpressed(self) -> str | None:
        """Names the settings of the original model that this description cannot hold."""
        names = self.details.unexpressed
        return ", ".join([*names[:12], *(["and more"] if names[12:] else [])]) or None

    @cached_property
    def parameters(self) -> int:
        """The count that publishers give: without vocabulary padding and multi-token prediction."""
        return self._count(Block.parameter_count)

    @cached_property
    def active_parameters(self) -> int:
        """The number of parameters that one token passes through."""
        return self._count(Block.active_parameter_count)

    @property
    def mtp_parameters(self) -> int:
        blocks = (self.next_token_input, *self.mtp_blocks)
        return round(self.mtp_copies * sum(block.parameter_count() for block in blocks))

    @property
    def mtp_blocks(self) -> list[LayerBlock]:
        return [block for layer in self.mtp_layers for block in layer]

    @property
    def mtp_copies(self) -> int:
        """The number of depths of multi-token prediction that have weights of their own."""
        return min(self.mtp_num_layers, 1) if self.mtp_use_repeated_layer else self.mtp_num_layers

    def sum_layers(self, measure: Callable[[Block], float]) -> float:
        """Returns the sum of `measure` over every block of every layer."""
        amounts = [sum(map(measure, layer)) for layer in self.distinct_layers]
        return sum(amounts[kind] for kind in self.kind_of_layer)

    def training_flops(self, seq_length: int) -> float:
        """Returns the FLOPs of one token's two passes, without recompute and masked attention scores."""
        layers = self.sum_layers(lambda block: block.forward_flops(seq_length))
        mtp_blocks = (self.next_token_input, *self.mtp_blocks, self.head)
        mtp = self.mtp_num_layers * sum(block.forward_flops(seq_length) for block in mtp_blocks)
        return 3 * (layers + self.head.forward_flops(seq_length) + mtp)

    def _count(self, measure: Callable[[Block], float]) -> int:
        unpadded = self.but(make_vocab_size_divisible_by=1)
        total = measure(unpadded.embedding) + self.sum_layers(measure) + measure(unpadded.head)
        if self.share_embeddings_and_output_weights:
            total -= unpadded.head.output_layer(1).size
        return round(total)


def _sections(kind: type[LayerBlock]) -> dict[str, type[LayerBlock]]:
    """Returns the sections that hold a block's fields: those of the blocks that it extends, then its own."""
    bases = (base for base in reversed(kind.__mro__) if issubclass(base, LayerBlock))
    return {base.section: base for base in bases if base.section}


def _read_block(kind: type[LayerBlock], trunk: Trunk, stored: dict[str, Any]) -> LayerBlock | None:
    fields = {name: stored[name] for name in kind.model_fields if name in stored} | {"trunk": trunk}
    if not kind.section:
        return kind.model_validate(fields)
    if stored.get(kind.section) is None:
        return None
    for key, owner in _sections(kind).items():
        section = stored.get(key)
        if isinstance(section, owner):
            section = section.model_dump(include=set(owner.own_fields()))
        if section is None:
            raise ValueError(f"A model with {kind.section} also needs {key}.")
        if not isinstance(section, dict):
            raise ValueError(f"{key} must be a mapping of settings, not {section!r:.60}.")
        fields |= known_keys(section, owner.own_fields())
    # `parse` names the section in an error, since the user has to mend the key there.
    return kind.parse(fields, kind.section)


def _layers(trunk: Trunk, blocks: Sequence[LayerBlock]) -> tuple[tuple[Layer, ...], tuple[Layer, ...]]:
    """Returns the model's layers, and those of one depth of multi-token prediction."""
    candidates = list(zip(*(block.in_each_layer() for block in blocks), strict=True))
    if hybrid := trunk.hybrid:
        mtp_layers = tuple(_lettered(letter, blocks) for letter in hybrid.prediction)
        return tuple(map(_lettered, hybrid.layers, candidates)), mtp_layers
    layers = tuple(map(_layer, candidates))
    return layers, layers[-1:] if trunk.mtp_num_layers else ()


def _lettered(letter: str, candidates: Sequence[LayerBlock | None]) -> Layer:
    if layer := _layer([block for block in candidates if block and block.letter == letter]):
        return layer
    kinds = {kind.letter: kind for kind in reversed(BLOCKS) if kind.letter}
    if letter in kinds:
        raise ValueError(
            f"The layer '{letter}' of hybrid_layer_pattern needs {kinds[letter].section} settings."
        )
    raise ValueError(f"hybrid_layer_pattern has the layer '{letter}'. These are modelled: {' '.join(kinds)}.")


def _layer(candidates: Sequence[LayerBlock | None]) -> Layer:
    present = [block for block in candidates if block]
    # A block never replaces one that extends it.
    pairs = [
        (type(new), type(old))
        for new in present
        for old in present
        if isinstance(old, new.replaces) and not isinstance(old, type(new))
    ]
    for new, old in pairs:
        if (old, new) in pairs:
            raise ValueError(f"A layer cannot have both {new.section} and {old.section}.")
    replaced = {old for _, old in pairs}
    return tuple(block for block in present if type(block) not in replaced)


def _write_blocks(blocks: Iterable[LayerBlock], exclude_defaults: bool = False) -> dict[str, Any]:
    parts = [{} if exclude_defaults else dict.fromkeys(kind.section for kind in BLOCKS if kind.section)]
    for block in blocks:
        fields = block.model_dump(exclude_defaults=exclude_defaults)
        for key, owner in _sections(type(block)).items():
            fields[key] = {name: fields.pop(name) for name in owner.own_fields() if name in fields}
        parts.append(fields)
    return _merged(parts)


def _merged(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Merges the blocks' values. A layer with full attention has a window of None, which must not win."""
    merged: dict[str, Any] = {}
    for part in parts:
        merged |= {key: value for key, value in part.items() if value is not None or key not in merged}
    return merged
