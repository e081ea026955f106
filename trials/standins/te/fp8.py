"""Stands in for fp8 with one scale per tensor, delayed or current. Values really are rounded to 8 bits."""

from typing import Any

import torch
from torch import Tensor

from . import blocks
from .kernel import TORCH_DTYPES, refuse


def to_float(x: Any) -> Tensor:
    """Returns the values of a plain tensor or of an fp8 one, which may hold only its transpose."""
    if blocks.is_block_scaled(x):
        return torch.empty(tuple(x.size()), device="meta")
    if not hasattr(x, "_scale_inv"):
        return x.float()
    data = x._data if x._data is not None else x._transpose.movedim(0, -1)
    return data.view(TORCH_DTYPES[x._fp8_dtype]).float() * x._scale_inv


def write_result(value: Tensor, out: Any, dtype: torch.dtype, quantizer: Any = None) -> Any:
    """Returns the result as a kernel would: quantized if that is asked for, and in `out` if given."""
    if quantizer is not None:
        return quantize(value.to(dtype), quantizer, out)
    if out is not None:
        return out.copy_(value.reshape(out.shape))
    return value.to(dtype, memory_format=torch.contiguous_format, copy=True)


def create_empty_quantized_tensor(
    quantizer: Any, shape: Any, dtype: torch.dtype, device: torch.device, pin_memory: bool = False
) -> Any:
    from transformer_engine.pytorch.tensor.float8_tensor import Float8Tensor, Float8TensorStorage

    if type(quantizer).__name__ not in ("Float8Quantizer", "Float8CurrentScalingQuantizer"):
        return blocks.empty(quantizer, shape, dtype, device)

    def data(wanted: bool, *size: int) -> Tensor | None:
        return torch.empty(size, dtype=torch.uint8, device=device) if wanted else None

    parts = {
        "data": data(quantizer.rowwise_usage, *shape),
        "data_transpose": data(quantizer.columnwise_usage, shape[-1], *shape[:-1]),
        "fp8_scale_inv": torch.empty(1, dtype=torch.float32, device=device),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return Float8TensorStorage(fake_dtype=dtype, **parts)
    return Float8Tensor(shape=shape, dtype=dtype, **parts)


def quantize(x: Tensor, quantizer: Any, out: Any = None, noop: Tensor | None = None) -> Any:
    if quantizer is None:
        return x
    if out is None:
        out = create_empty_quantized_tensor(quantizer, x.shape, x.dtype, x.device)
    if x.is_meta or (noop is not None and noop.item()):
        return out
    dtype = TORCH_DTYPES[quantizer.dtype]
    limit = torch.finfo(dtype).max
    scale = _scale(x, quantizer, limit)
    data = (x.float() * scale).clamp(-limit, limit).to(dtype).view(torch.uint8)
    out._scale_inv.copy_(1 / scale)
    if out._data is not None:
        out._data.copy_(data.reshape(out._data.shape))
    if out._transpose is not None:
        out._transpose.copy_(data.movedim(-1, 0).reshape(out._transpose.shape))
        out._transpose_invalid = False
    return out


def _scale(x: Tensor, quantizer: Any, limit: float) -> Tensor:
    amax = x.abs().max().float() if x.numel() else torch.zeros(())
    if type(quantizer).__name__ == "Float8Quantizer":  # delayed: this amax sets a later step's scale
        quantizer.amax.copy_(torch.maximum(quantizer.amax, amax))
        return quantizer.scale.view(())
    if quantizer.with_amax_reduction:  # shards that will be gathered need one scale
        torch.distributed.all_reduce(amax, torch.distributed.ReduceOp.MAX, quantizer.amax_reduction_group)
    return torch.where(amax > 0, limit / amax, 1.0)


def compute_amax(x: Tensor, amax: Tensor) -> None:
    amax.copy_(x.abs().max())


def multi_tensor_compute_scale_and_scale_inv(
    chunk: int, overflow: Tensor, lists: list[list[Tensor]], limit: float, powers_of_two: bool, least: float
) -> None:
    refuse(powers_of_two and not overflow.is_meta, "scales that are powers of two")
    for amax, scale, inverse in zip(*lists, strict=True):
        scale.copy_(torch.where(amax > 0, limit / amax.clamp(min=least), 1.0))
        inverse.copy_(1 / scale)


def split_quantize(x: Tensor, sizes: list[int], quantizers: list[Any], **_: Any) -> list[Any]:
    return [quantize(part, quantizer) for part, quantizer in zip(x.split(sizes), quantizers, strict=True)]


def bgrad_quantize(grad: Tensor, quantizer: Any) -> list[Any]:
    return [grad.float().flatten(0, -2).sum(0).to(grad.dtype), quantize(grad, quantizer)]


def dequantize(x: Any, dtype: int) -> Tensor:
    return to_float(x).to(TORCH_DTYPES[dtype])


def fp8_transpose(data: Tensor, dtype: int, out: Tensor | None = None) -> Tensor:
    return write_result(data.movedim(-1, 0), out, torch.uint8)


def fused_amax_and_scale_update_after_reduction(
    reduced: Tensor, histories: list[Tensor], scales: list[Tensor], algorithm: str, dtype: int, margin: float
) -> None:
    limit = torch.finfo(TORCH_DTYPES[dtype]).max
    amaxes = reduced.split([history.size(1) for history in histories])
    for newest, history, scale in zip(amaxes, histories, scales, strict=True):
        history[0] = newest
        amax = history.amax(0) if algorithm == "max" else newest
        scale.copy_(torch.where(amax > 0, limit / amax / 2**margin, scale))
        history.copy_(history.roll(-1, 0))
        history[0] = 0


def fused_multi_row_padding(x: Tensor, out: Tensor, rows: list[int], out_rows: list[int]) -> None:
    """Gives each expert's rows the count that fp8 needs, or takes that padding off again."""
    for source, target in zip(x.split(rows), out.split(out_rows), strict=True):
        shared = min(len(source), len(target))
        target.zero_()[:shared] = source[:shared]


KERNELS = {
    "bgrad_quantize": bgrad_quantize,
    "compute_amax": compute_amax,
    "create_empty_quantized_tensor": create_empty_quantized_tensor,
    "dequantize": dequantize,
    "fp8_transpose": fp8_transpose,
    "fused_amax_and_scale_update_after_reduction": fused_amax_and_scale_update_after_reduction,
    "fused_multi_row_padding": fused_multi_row_padding,
    "fused_multi_row_unpadding": fused_multi_row_padding,
    "multi_tensor_compute_scale_and_scale_inv": multi_tensor_compute_scale_and_scale_inv,
    "quantize": quantize,
    "split_quantize": split_quantize,
}
