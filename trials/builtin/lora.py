"""Freezes the model and adds LoRA's adapters, so that a trial has the memory and the time of fine-tuning.

Dense adapters are sharded, and keep their inputs, as Megatron-Bridge's do.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch.nn.functional import linear

from .weights import generator_for

_SPLIT_BY_INPUT = ("linear_proj", "linear_fc2", "out_proj")
Draw = Callable[..., torch.Tensor]


def add_adapters(chunk: Any, model: Any, lora: dict[str, Any], device: torch.device, seed: int) -> None:
    chunk.requires_grad_(False)
    of_experts: dict[str, torch.nn.Module] = {}
    for name, base in list(chunk.named_modules()):
        kind = name.rpartition(".")[2]
        if kind not in lora["targets"]:
            continue
        layer, is_expert = name.partition(".experts.")[0], ".experts." in name
        generator = generator_for(chunk, model, f"{layer}.{kind}.adapter", device, seed)

        def draw(*shape: int, generator: Any = generator) -> torch.Tensor:
            """Unlike in real fine-tuning, no matrix starts at zero, so that every gradient is checked."""
            return torch.empty(shape, device=device).normal_(std=0.02, generator=generator)

        shape = _Shape(base, kind, lora["rank"], model.gated_linear_unit)
        if is_expert:  # All the routed experts of a layer share one adapter.
            adapter = of_experts.setdefault(f"{layer}.{kind}", _ExpertAdapter(shape, draw))
        elif kind == "router" or type(base).__name__ == "TELinear":  # Tensor parallelism splits neither.
            adapter = _WholeAdapter(shape, chunk.config, draw)
        else:
            adapter = _SplitAdapter(shape, base, chunk.config, draw)
        base.adapter = adapter
        if kind == "router":
            _add_to_gating(base)
        else:
            base.register_forward_hook(_add_to_output)
    if chunk.pre_process and chunk.config.recompute_granularity == "full":
        # A recomputed layer has no backward pass unless its input needs a gradient.
        chunk.embedding.register_forward_hook(lambda _, __, embedded: embedded.detach().requires_grad_())


class _Shape:
    """The size of this rank's part of a linear layer, and how the layer is split."""

    def __init__(self, base: Any, kind: str, rank: int, gated: bool) -> None:
        self.outputs, self.inputs = (base.weight0 if hasattr(base, "weight0") else base.weight).shape
        self.rank, self.by_input = rank, kind in _SPLIT_BY_INPUT
        self.halves = 2 if gated and kind == "linear_fc1" else 1  # A rank holds its gates, then its values.

    def own_rows(self, whole: torch.Tensor, ranks: int, rank: int) -> torch.Tensor:
        return whole.unflatten(0, (self.halves, ranks, -1))[:, rank].flatten(0, 1)


class _SplitAdapter(torch.nn.Module):
    def __init__(self, shape: _Shape, base: Any, config: Any, draw: Draw) -> None:
        super().__init__()
        ranks, rank = config.tensor_model_parallel_size, parallel_state.get_tensor_model_parallel_rank()
        self.by_input, self.sequence_parallel = shape.by_input, config.sequence_parallel
        self.gathers_input = config.sequence_parallel and not shape.by_input
        if hasattr(base, "return_layernorm_output"):  # The adapter reads the output of the layer's own norm.
            base.return_layernorm_output = True
            base.return_layernorm_output_gathered = self.gathers_input and not config.tp_comm_overlap
            self.gathers_input &= config.tp_comm_overlap
        plain = copy.copy(config)
        plain.sequence_parallel = plain.perform_initialization = False
        options = {"config": plain, "init_method": None, "bias": False}
        inputs, outputs = shape.inputs, shape.outputs * ranks
        if shape.by_input:
            inputs, outputs = shape.inputs * ranks, shape.outputs
            self.linear_in = tensor_parallel.RowParallelLinear(
                inputs, shape.rank, input_is_parallel=True, skip_bias_add=True, **options
            )
        else:
            self.linear_in = tensor_parallel.ColumnParallelLinear(
                inputs,
                shape.rank,
                gather_output=True,
                disable_grad_reduce=config.sequence_parallel,
                **options,
            )
        self.linear_out = tensor_parallel.ColumnParallelLinear(
            shape.rank, outputs, gather_output=shape.by_input, **options
        )
        self.linear_in.weight.data.copy_(draw(shape.rank, inputs).chunk(ranks, int(shape.by_input))[rank])
        self.linear_out.weight.data.copy_(shape.own_rows(draw(outputs, shape.rank), ranks, rank))
        for weight, dim in ((self.linear_in.weight, int(shape.by_input)), (self.linear_out.weight, 0)):
            vars(weight).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.gathers_input:
            x = tensor_parallel.gather_from_sequence_parallel_region(x)
        x = self.linear_out(self.linear_in(x)[0])[0]
        if self.by_input and self.sequence_parallel:
            return tensor_parallel.scatter_to_sequence_parallel_region(x)
        return x


class _WholeAdapter(torch.nn.Module):
    """Every rank has both matrices whole."""

    def __init__(self, shape: _Shape, config: Any, draw: Draw) -> None:
        super().__init__()
        self.first = _summed(draw(shape.rank, shape.inputs), config.sequence_parallel)
        self.second = _summed(draw(shape.outputs, shape.rank), config.sequence_parallel)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(linear(x.to(self.first.dtype), self.first), self.second)


class _ExpertAdapter(torch.nn.Module):
    """Every rank has both matrices whole, and uses the part that suits its share of an expert."""

    def __init__(self, shape: _Shape, draw: Draw) -> None:
        super().__init__()
        self.shape, self.ranks = shape, parallel_state.get_expert_tensor_parallel_world_size()
        self.rank = parallel_state.get_expert_tensor_parallel_rank()
        self.first = _summed(draw(shape.rank, shape.inputs * (self.ranks if shape.by_input else 1)), True)
        self.second = _summed(draw(shape.outputs * (1 if shape.by_input else self.ranks), shape.rank), True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.shape.by_input:
            return linear(linear(x, self.first.chunk(self.ranks, 1)[self.rank]), self.second)
        return linear(linear(x, self.first), self.shape.own_rows(self.second, self.ranks, self.rank))


def _summed(values: torch.Tensor, over_tensor_ranks: bool) -> torch.nn.Parameter:
    """Megatron sums the gradient of a parameter with this mark over the tensor-parallel ranks."""
    parameter = torch.nn.Parameter(values)
    vars(parameter)["sequence_parallel"] = over_tensor_ranks
    return parameter


def _add_to_output(base: Any, inputs: tuple[Any, ...], result: tuple[Any, ...]) -> tuple[Any, Any]:
    """A layer with a norm returns the norm's output too, either last or paired with its own."""
    output, bias, x = (*result, inputs[0])[:3]
    if isinstance(output, tuple):
        output, x = output
    return output + base.adapter(x.contiguous()).view_as(output), bias


def _add_to_gating(router: Any) -> None:
    gating = router.gating

    def with_adapter(x: torch.Tensor) -> torch.Tensor:
        logits = gating(x)
        return logits + router.adapter(x).to(logits.dtype)

    router.gating = with_adapter
