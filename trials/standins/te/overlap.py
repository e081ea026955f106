"""Stands in for the buffers of tensor-parallel overlap, in shapes only. It serves meta tensors.

Transformer Engine's own `initialize_ub` and layers then decide which uses are legal.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .host_buffers import outside_allocator
from .kernel import refuse


class UserBuffer:
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, _: Any, ranks: int, *__: Any, **___: Any):
        refuse(not torch.empty(0, device="cuda").is_meta, "tp_comm_overlap on CPU ranks")
        self.size, self.dtype, self.ranks = math.prod(shape), dtype, ranks

    def get_buffer(self, local_chunk: bool = False, shape: Sequence[int] | None = None) -> torch.Tensor:
        size = self.size // (self.ranks if local_chunk else 1)
        if shape and math.prod(shape) != size:
            raise RuntimeError(f"A user buffer of {size} elements cannot hold the shape {tuple(shape)}.")
        return outside_allocator(tuple(shape or [size]), self.dtype)

    def copy_into_buffer(self, tensor: torch.Tensor, local_chunk: bool = False) -> None:
        if tensor.element_size() != self.dtype.itemsize:
            raise RuntimeError(f"A user buffer of {self.dtype} cannot hold {tensor.dtype}.")
        self.get_buffer(local_chunk, tensor.shape)

    def is_fp8_ubuf(self) -> bool:
        return self.dtype.itemsize == 1

    def is_atomic_gemm(self) -> bool:
        return False

    def with_cublasmp(self) -> bool:
        return False

    def get_communication_stream(self) -> tuple[Any, Any]:
        return torch.cuda.Stream(), torch.cuda.Stream()


MEMBERS = {
    "CommOverlap": UserBuffer,
    "CommOverlapP2P": UserBuffer,
    "CommOverlapHelper": lambda *_: None,
    "bulk_overlap_ag_with_external_gemm": lambda *_: None,
    "device_supports_multicast": lambda: True,
    "get_stream_priority_range": lambda: (0, -1),
    "ubuf_built_with_mpi": lambda: False,
}
