"""Compiles Megatron's fused kernels on all pipeline stages at once, as Megatron-LM does at its start.

Left to the first step, each stage would compile while the others wait, forwards and then backwards.
"""

from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.fusions.fused_bias_gelu import bias_gelu_impl
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.transformer import TransformerConfig


def warm_up_kernels(config: TransformerConfig, seq_length: int, samples: int, device: torch.device) -> None:
    """Uses a real layer's shapes, since a kernel is compiled for its shapes. It draws random numbers."""
    ranks, positions = config.tensor_model_parallel_size, seq_length // config.context_parallel_size

    def activations(positions: int, width: int) -> torch.Tensor:
        shape = positions, samples, width
        return torch.zeros(shape, dtype=config.params_dtype, device=device, requires_grad=True).clone()

    def bias(width: int) -> Any:
        values = torch.zeros(width, dtype=config.params_dtype, device=device)
        return torch.nn.Parameter(values) if config.add_bias_linear else None

    outputs = []
    if config.bias_activation_fusion:
        width = config.ffn_hidden_size // ranks * (2 if config.gated_linear_unit else 1)
        activate = bias_swiglu_impl if config.gated_linear_unit else bias_gelu_impl
        outputs.append(activate(activations(positions, width), bias(width)))
    if config.bias_dropout_fusion:
        shape = positions // ranks if config.sequence_parallel else positions, config.hidden_size
        add = get_bias_dropout_add(training=True, fused=True)
        outputs.append(add((activations(*shape), bias(shape[1])), activations(*shape), config.hidden_dropout))
    for output in outputs:
        output.backward(torch.zeros_like(output))
