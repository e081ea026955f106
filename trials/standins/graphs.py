"""Stands in for CUDA graphs on meta tensors. Recording runs the real code, and a replay does nothing.

A replay only writes values into tensors that the recording made, so every shape is as on a GPU.
"""

import contextlib
from typing import Any

import torch

from ..hooks import after_import
from .te.kernel import patch


class _Graph:
    def register_generator_state(self, state: torch.Generator) -> None: ...

    def replay(self) -> None: ...

    def reset(self) -> None: ...


class _Generator(torch.Generator):
    """Graphs need a generator that only a GPU has. Meta tensors draw no numbers, so any state will do."""

    def graphsafe_get_state(self) -> torch.Generator:
        return self

    def graphsafe_set_state(self, state: torch.Generator) -> torch.Generator:
        return self


def install() -> None:
    patch(torch.cuda, default_generators=(_Generator(),))
    after_import(
        "megatron.core.tensor_parallel.random", lambda module: patch(module, _lazy_init=lambda: None)
    )
    patch(torch.cuda, CUDAGraph=_Graph, graph=lambda *_, **__: contextlib.nullcontext())
    patch(torch.cuda, graph_pool_handle=lambda: (0, 0), set_rng_state=lambda *_: None)
    after_import("transformer_engine.pytorch.graph", _keep_tensors)


def _keep_tensors(module: Any) -> None:
    """It would hold a graph's tensors by their address, which a meta tensor lacks."""
    patch(module, make_weak_ref=lambda tensors: tensors, _graph_pool_handle=lambda: (0, 0))
