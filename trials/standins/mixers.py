"""Stands in for the kernels of Mamba-2, gated DeltaNet and sparse attention's indexer.

On meta tensors, the packages' own autograd code runs if they are installed, so its temporaries are real.
Anywhere else the functions of `recurrences.py` take their place. Those keep the same tensors for the
backward pass.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from importlib import import_module, metadata, util
from types import ModuleType
from typing import Any

import torch

from ..hooks import after_import, before_import
from . import recurrences, sparse_attention
from .te.kernel import patch

_SSM = "megatron.core.ssm"
_DELTA_NET_MODULES = (
    f"{_SSM}.gated_delta_net",
    f"{_SSM}.gated_delta_net.common",
    f"{_SSM}.gated_delta_net.gdn",
)


def install(device: torch.device) -> None:
    """Call it before Megatron is imported."""
    is_real = {
        name: device.type == "meta" and all(map(util.find_spec, packages))
        for name, packages in (
            ("mamba", ("mamba_ssm", "causal_conv1d", "triton")),
            ("fla", ("fla", "triton")),
        )
    }
    if any(is_real.values()):
        before_import(_SSM, functools.partial(_load_without_kernels, **is_real))
    if not is_real["mamba"]:
        after_import(f"{_SSM}.mamba_mixer", _replace_mamba)
    for name in _DELTA_NET_MODULES:
        after_import(name, functools.partial(_replace_delta_net, kernels=not is_real["fla"]))
        if device.type == "meta":
            after_import(name, _trust_document_ends)
    after_import("megatron.core.transformer.attention", _fuse_output_gate)
    after_import(
        "megatron.core.transformer.experimental_attention_variant.dsa",
        lambda module: patch(module, hadamard_transform=recurrences.hadamard_transform),
    )
    sparse_attention.install(device)


def _load_without_kernels(mamba: bool, fla: bool) -> None:
    def skip(tuner: Any, *_: Any, **__: Any) -> None:
        tuner.best_config = tuner.configs[0]  # Mamba's backward pass sizes its partial sums by it.

    triton = import_module("triton")
    patch(triton.JITFunction, run=lambda *_, **__: None)
    patch(triton.runtime.Autotuner, run=skip)
    patch(torch.cuda, device=_AnyDevice)
    if mamba:
        # The compiled module is reached only through custom operators, which do nothing on meta tensors.
        sys.modules["causal_conv1d_cuda"] = ModuleType("causal_conv1d_cuda")
        # The package's own start would import Mamba 1's compiled module, and Megatron needs none of it.
        spec: Any = util.find_spec("mamba_ssm")
        sys.modules["mamba_ssm"] = package = util.module_from_spec(spec)
        patch(package, __version__=metadata.version("mamba_ssm"))
    if fla:  # Its own autotuner overrides Triton's.
        after_import("fla.ops.utils.cache", lambda module: patch(module.CachedAutotuner, run=skip))


class _AnyDevice(contextlib.nullcontext[Any]):
    """PyTorch checks for instances of `torch.cuda.device`, so its stand-in has to be a class too."""


def _replace_mamba(module: Any) -> None:
    class Norm(torch.nn.Module):
        def __init__(
            self, size: int, eps: float, group_size: int, norm_before_gate: bool, **place: Any
        ) -> None:
            super().__init__()
            self.weight, self.eps, self.group_size = (
                torch.nn.Parameter(torch.ones(size, **place)),
                eps,
                group_size,
            )

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return recurrences.grouped_rms_norm(x, self.weight, self.eps, self.group_size)

        def sharded_state_dict(
            self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
        ) -> Any:
            state = self.state_dict(keep_vars=True)
            return module.make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets)

    patch(
        module,
        HAVE_MAMBA_SSM=True,
        MAMBA_HAS_STATE_DTYPE=False,
        ExtendedRMSNorm=Norm,
        mamba_split_conv1d_scan_combined=recurrences.mamba_split_conv1d_scan_combined,
        _check_mamba_sequence_packing_support=lambda **_: (True, None),
    )


def _replace_delta_net(module: Any, kernels: bool) -> None:
    if kernels:
        patch(module, HAVE_FLA=True, **{f.__name__: f for f in recurrences.OF_DELTA_NET})

    def gated_norm(self: Any, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        normed = self.out_norm(x.reshape(-1, x.size(-1)))
        return recurrences.fused(lambda y, z: y * self.act_fn(z), normed, gate.reshape(normed.shape))

    # On a GPU the gates are compiled, and keep only their inputs. Run eagerly, they would keep fp32 copies.
    for name in ("_apply_gated_norm", "_apply_gated_norm_unfused"):
        _replace_method(module, name, gated_norm)


def _trust_document_ends(module: Any) -> None:
    """Skips DeltaNet's check of packed rows.

    DeltaNet checks the values at which packed documents end, and meta tensors have none.
    """

    def resolve(self: Any, padded: Any, actual: Any, *_: Any, **__: Any) -> Any:
        return actual if padded is None else padded

    _replace_method(module, "_resolve_cu_seqlens", resolve)


def _replace_method(module: Any, name: str, method: Callable[..., Any]) -> None:
    for layer in vars(module).values():
        if isinstance(layer, type) and name in vars(layer):
            setattr(layer, name, method)


def _fuse_output_gate(module: Any) -> None:
    def gated(self: Any, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return recurrences.fused(lambda y, z: y * z.sigmoid().reshape(y.shape), x, gate)

    module.Attention._apply_output_gate = gated
