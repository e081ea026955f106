"""Loads Transformer Engine's Python without its libraries, and rewrites the checks that only a GPU passes."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

import torch

from .extensions import with_placeholders

# No stand-in can make a device's type read "cuda", and offload skips any other tensor without a word.
_OFFLOADERS = (
    "transformer_engine.pytorch.cpu_offload",
    "megatron.core.pipeline_parallel.fine_grained_activation_offload",
    "megatron.core.activation_policy.offload.fine_grained_activation_offload",  # its place from 0.21 on
)
_FSDP_BUFFERS = "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer"


def load_without_libraries(device: torch.device) -> None:
    rewordings: dict[str, tuple[str, ...]]  # for each module: an old text, its new text, and so on
    rewordings = dict.fromkeys(_OFFLOADERS, ('device.type == "cuda"', f'device.type == "{device.type}"'))
    # Its norms take a weight on the meta device for one that is still to be initialized.
    rewordings["transformer_engine.pytorch.ops.op"] = ('device.type == "meta"', 'device.type == "deferred"')
    # A CPU build of PyTorch refuses a bare device index.
    rewordings["transformer_engine.pytorch.utils"] = (
        "device = torch.device(device)\n",
        'device = torch.device(f"cuda:{device}" if isinstance(device, int) else device)\n',
    )
    if device.type == "cpu":
        # Triton's interpreter would run a Python program for each token. The dense path gives the same sum.
        rewordings["megatron.core.fusions.fused_embedding_wgrad"] = ("and grad.is_cuda", "and False")
        # Older releases of it convert an array to a number in a way that NumPy now refuses.
        rewordings["triton.runtime.interpreter"] = ("int(self.handle.data))", "self.handle.data.item())")
    else:
        # On a GPU, FSDP finds on the meta device only the weights that their modules can initialize later.
        rewordings[_FSDP_BUFFERS] = (
            *("and p.is_meta:", 'and hasattr(self.param_to_direct_module[p][1], "reset_parameters"):'),
            *("assert not p.is_meta,", "assert True,"),
            # A move from meta to a GPU always makes new parameters, and a move to meta may not.
            *(
                "zip(old_params, new_params):",
                "(p for p in zip(old_params, new_params) if p[0] is not p[1]):",
            ),
        )
        # The experts' token counts must stay on the host, where they have values.
        rewordings["transformer_engine.pytorch.permutation"] = (
            *("tokens_per_expert.to(inp.device)", "tokens_per_expert"),
            *("dtype=cum_pad.dtype, device=inp.device", "dtype=cum_pad.dtype"),
        )
    sys.meta_path.insert(0, _Finder(rewordings))
    sys.modules.pop("transformer_engine", None)
    sys.modules["transformer_engine.jax"] = None  # type: ignore[assignment]
    # Only export needs ONNX, so the extra leaves out its four packages.
    onnx = "transformer_engine.pytorch.onnx_extensions"
    sys.modules[onnx] = with_placeholders(ModuleType(onnx))

    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # it then loads no shared library
    try:
        import_module("transformer_engine.pytorch")
    finally:
        del os.environ["NVTE_PROJECT_BUILDING"]  # a child process must find a real install whole
    # Like cuBLAS's own, this workspace is left to the predictor. It would dwarf a model that a CPU can train.
    gemm = sys.modules["transformer_engine.pytorch.cpp_extensions.gemm"]
    vars(gemm)["get_cublas_workspace_size_bytes"] = lambda: 0
    if device.type == "meta":  # These two read values: nvfp4's random signs, and an offloaded fp8 weight.
        tensors = "transformer_engine.pytorch.tensor"
        vars(sys.modules[f"{tensors}.nvfp4_tensor"])["get_sign_from_vector"] = lambda _: 0
        sys.modules[tensors].QuantizedTensor.cpu = lambda weight: weight.dequantize().cpu()
    # Under fp8 its own checkpoint does the recompute, and would start CUDA to read the random state.
    vars(sys.modules["transformer_engine.pytorch.distributed"])["_lazy_init"] = lambda: None


class _Finder:
    def __init__(self, rewordings: dict[str, tuple[str, ...]]) -> None:
        self.rewordings = rewordings

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "transformer_engine.pytorch":
            vars(sys.modules["transformer_engine.common"])["load_framework_extension"] = lambda _: None
        spec = PathFinder.find_spec(name, path) if name in self.rewordings else None
        if spec and spec.origin:
            spec.loader = _RewordingLoader(name, spec.origin, *self.rewordings[name])
        return spec


class _RewordingLoader(SourceFileLoader):
    """It neither reads nor writes cached bytecode, so the installed package stays as it is."""

    def __init__(self, name: str, path: str, *texts: str) -> None:
        super().__init__(name, path)
        self.changes = list(zip(texts[::2], texts[1::2], strict=True))

    def get_code(self, name: str) -> CodeType:
        source = self.get_source(name) or ""
        for old, new in self.changes:
            source = source.replace(old, new)
        return compile(source, self.path, "exec", dont_inherit=True)
