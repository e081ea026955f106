"""Describes LoRA: the model is frozen, and some of its linear layers get a small trainable adapter."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from autotune.errors import InputError, unknown_name
from autotune.models.block import Block
from autotune.models.costs import Parameter, Sharding
from autotune.models.model import Model
from autotune.schema import Record

DEFAULT_TARGETS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
MIXER_TARGETS = ("in_proj", "out_proj")  # Mamba and DeltaNet have these in place of attention's two.
MAX_RANK = 4096
# Hugging Face splits the layers that Megatron fuses, so its names have no exact counterpart.
_HUGGING_FACE = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "linear_qkv"),
    **dict.fromkeys(("gate_proj", "up_proj"), "linear_fc1"),
    **{"o_proj": "linear_proj", "down_proj": "linear_fc2"},
}


class Lora(Record):
    rank: Annotated[int, Field(gt=0, le=MAX_RANK)]
    targets: Annotated[tuple[str, ...], Field(min_length=1)] = DEFAULT_TARGETS  # Megatron's module names
    # As in Megatron-Bridge, the routed experts of one rank share an adapter, unless this is false.
    share_expert_adapters: bool = True

    def adapts(self, weight: Parameter) -> bool:
        return weight.kind == "matrix" and weight.name.rpartition(".")[2] in self.targets

    def adapter(self, weight: Parameter, sharding: Sharding) -> tuple[Parameter, Parameter]:
        """Returns one rank's part of the matrix that narrows the input, and of the one that widens it again.

        Megatron-Bridge splits the first as the weight is split, and the second always by its outputs.
        """
        ranks = sharding.expert_tp if weight.expert else sharding.tp
        inner = self.rank / ranks if weight.split == "column" else self.rank
        outputs = weight.outputs / ranks if weight.split == "row" else weight.outputs
        whole = replace(weight, quantized=False, copies=1 if self.share_expert_adapters else weight.copies)
        return (
            replace(whole, name=f"{weight.name}.linear_in", outputs=inner),
            replace(whole, name=f"{weight.name}.linear_out", outputs=outputs, inputs=self.rank),
        )

    def adapters(self, weights: Iterable[Parameter], sharding: Sharding) -> list[Parameter]:
        return [part for weight in weights if self.adapts(weight) for part in self.adapter(weight, sharding)]

    def parameters(self, model: Model) -> int:
        """Returns the number of parameters in all the adapters, with those of multi-token prediction."""

        def count(block: Block) -> float:
            return sum(part.size for part in self.adapters(block.parameters(Sharding()), Sharding()))

        return round(model.sum_layers(count) + model.mtp_copies * sum(map(count, model.mtp_blocks)))

    def on(self, model: Model) -> "Lora":
        """Returns a trainer's LoRA as `make_lora` would, without the targets that the model cannot have."""
        ordered = dict.fromkeys((*DEFAULT_TARGETS, *linear_modules(model)))
        return self.but(targets=tuple(name for name in ordered if name in self.targets) or self.targets)

    def __str__(self) -> str:
        return f"LoRA of rank {self.rank} on {', '.join(self.targets)}"


def linear_modules(model: Model) -> list[str]:
    """Returns the names of the linear modules in the model's layers, any of which can have an adapter."""
    matrices = (matrix for block in model.blocks for matrix in block.matrices(Sharding()))
    return list(dict.fromkeys(matrix.name.rpartition(".")[2] for matrix in matrices))


def make_lora(model: Model, rank: int | None, targets: str | Sequence[str] | None) -> Lora | None:
    """Reads `--lora-rank` and `--lora-targets`. The order in which the targets are typed does not matter."""
    if rank is None:
        if targets is not None:
            raise InputError("--lora-targets needs --lora-rank, like --lora-rank 16.")
        return None
    if not 0 < rank <= MAX_RANK:
        raise InputError(f"--lora-rank must be from 1 to {MAX_RANK:,}, not {rank:,}.")
    present = linear_modules(model)
    if targets is None:
        return Lora(rank=rank, targets=tuple(n for n in (*DEFAULT_TARGETS, *MIXER_TARGETS) if n in present))
    text = targets if isinstance(targets, str) else ",".join(targets)
    names = {name.strip("[]'\"") for name in text.lower().replace(",", " ").split()} - {""}
    if not names:
        raise InputError(f"--lora-targets names no module. {model.name} has {', '.join(present)}.")
    for name in sorted(names - {*present, *DEFAULT_TARGETS}):
        if name in _HUGGING_FACE and _HUGGING_FACE[name] in present:
            raise InputError(f"--lora-targets takes Megatron's names. {name} is in {_HUGGING_FACE[name]}.")
        raise unknown_name("LoRA target", name, present)
    if not names & set(present):
        raise InputError(f"{model.name} has no {' or '.join(sorted(names))}. It has {', '.join(present)}.")
    ordered = dict.fromkeys((*DEFAULT_TARGETS, *present))
    return Lora(rank=rank, targets=tuple(name for name in ordered if name in names))
