"""Stands in for matrix products. Like cuBLAS's, they add up in fp32 and round once, at the end."""

from typing import Any

from torch import Tensor

from .fp8 import to_float, write_result
from .kernel import TORCH_DTYPES, refuse


def generic_gemm(
    a: Any,
    transpose_a: bool,
    b: Any,
    transpose_b: bool,
    out: Any,
    quantizer: Any,
    dtype: int | None,
    bias: Tensor | None,
    bias_dtype: int,
    gelu: bool,
    gelu_input: Tensor | None,
    backward: bool,
    workspace: Tensor,
    workspace_bytes: int,
    accumulate: bool,
    split_accumulator: bool,
    alpha: float = 1.0,
    beta: float = 1.0,
    extra_output: Tensor | None = None,
    **_: Any,
) -> list[Any]:
    refuse(gelu, "a GELU inside a matrix product")
    result = alpha * _product(a, transpose_a, b, transpose_b)
    bias_grad = None
    if bias is not None and backward:
        bias_grad = _bias_grad(b).to(TORCH_DTYPES[bias_dtype])
    elif bias is not None:
        result += bias
    if accumulate:
        result += beta * out.view(result.shape)
    result_dtype = a.dtype if dtype is None else TORCH_DTYPES[dtype]
    return [write_result(result, out, result_dtype, quantizer), bias_grad, None, extra_output]


def te_general_grouped_gemm(
    a: list[Any],
    transpose_a: bool,
    b: list[Any],
    transpose_b: bool,
    out: list[Tensor],
    dtype: int,
    rows: list[int],
    biases: list[Tensor],
    bias_dtype: int,
    single_output: bool,
    gelu_inputs: list[Tensor],
    backward: bool,
    workspaces: list[Tensor],
    workspace_bytes: int,
    accumulate: bool,
    split_accumulator: bool,
    multiprocessors: int,
) -> list[Tensor]:
    """Runs one product for each expert. In the backward pass, `biases` receives their gradients."""
    outputs = out[0].split(rows) if single_output else out
    for one_a, one_b, output, bias in zip(a, b, outputs, biases, strict=True):
        result = _product(one_a, transpose_a, one_b, transpose_b).reshape(output.shape)
        if bias.numel() and backward:
            bias.copy_(_bias_grad(one_b))
        elif bias.numel():
            result += bias
        output.copy_(result + output if accumulate else result)
    return biases


def wgrad_gemm_accum(x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
    """Stands in for Apex's kernel, which Megatron's own linear layers call."""
    main_grad.copy_(_product(x, False, grad, True) + main_grad)


def _product(a: Any, transpose_a: bool, b: Any, transpose_b: bool) -> Tensor:
    """The flags are cuBLAS's, whose matrices are column-major, so the factors swap places."""
    right, left = to_float(a).flatten(0, -2), to_float(b)
    return (left.flatten(0, -2).T if transpose_b else left) @ (right.T if transpose_a else right)


def _bias_grad(grad: Any) -> Tensor:
    return to_float(grad).flatten(0, -2).sum(0)


KERNELS = {"generic_gemm": generic_gemm, "te_general_grouped_gemm": te_general_grouped_gemm}
