"""Stands in for the compiled modules of Transformer Engine, and those of Apex that Megatron uses."""

import enum
from importlib import metadata
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import attention, blocks, fp8, gemm, norms, optimizer, overlap, rope, softmax
from .kernel import as_one_kernel, refuse

_DTYPES = {
    "kByte": 0,
    "kInt32": 2,
    "kFloat32": 4,
    "kFloat16": 5,
    "kBFloat16": 6,
    "kFloat8E4M3": 7,
    "kFloat8E5M2": 8,
    "kFloat4E2M1": 10,
}
_DTYPES_FROM_2_21 = {"kFloat8E8M0": 9, "kFloat8UE5M3": 11}
_ATTENTION_BACKENDS = {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}


def modules() -> dict[str, ModuleType]:
    return {module.__name__: module for module in (_transformer_engine(), *_apex())}


def _module(name: str, **members: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None), __all__=list(members))
    return module


def _transformer_engine() -> ModuleType:
    # Transformer Engine asserts that the first two have exactly the members of its own copies.
    old = metadata.version("transformer_engine").startswith("2.20")
    forward = [f"GEMM{number}_{part}" for number in "123" for part in ("INPUT", "WEIGHT", "OUTPUT")]
    backward = [f"GRAD_{part}{number}" for number in "123" for part in ("OUTPUT", "INPUT")]
    members = {
        "DType": _DTYPES if old else _DTYPES | _DTYPES_FROM_2_21,
        "NVTE_Fused_Attn_Backend": _ATTENTION_BACKENDS,
        "FP8FwdTensors": {name: index for index, name in enumerate(forward)},
        "FP8BwdTensors": {name: index for index, name in enumerate(backward)},
    }
    kernels: dict[str, Any] = {}
    for source in (attention, blocks, fp8, gemm, norms, optimizer, rope, softmax):
        kernels |= source.KERNELS
    module = _module(
        "transformer_engine_torch",
        **{name: enum.IntEnum(name, values) for name, values in members.items()},
        **{name: as_one_kernel(kernel) for name, kernel in kernels.items()},
        **overlap.MEMBERS,
        get_fused_attn_backend=lambda _: (_ATTENTION_BACKENDS["NVTE_F16_arbitrary_seqlen"], ""),
        get_cudnn_version=lambda: 91900,
        get_cublasLt_version=lambda: 130100,
        get_num_cublas_streams=lambda: 4,
    )
    return with_placeholders(module)


def _apex() -> list[ModuleType]:
    accumulate = as_one_kernel(gemm.wgrad_gemm_accum)
    softmaxes = [
        _module(
            f"{name}_cuda",
            forward=as_one_kernel(forward),
            backward=as_one_kernel(softmax.backward),
            get_batch_per_block=lambda *_: 1,
        )
        for name, forward in softmax.FORWARDS.items()
    ]
    return [
        _module(
            "fused_weight_gradient_mlp_cuda",
            wgrad_gemm_accum_fp32=accumulate,
            wgrad_gemm_accum_fp16=accumulate,
        ),
        *softmaxes,
    ]


def with_placeholders(module: ModuleType) -> ModuleType:
    """Lets any other name be imported from the module. Calling such a placeholder fails with its name."""

    def placeholder(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = _OpenEnum(name, (), {}) if name[0].isupper() else lambda *_, **__: refuse(True, f"`{name}`")
        setattr(module, name, value)
        return value

    vars(module)["__getattr__"] = placeholder
    return module


class _Member(str):
    """An enum's member. The stand-ins read its name, and its number only has to be unique."""

    number: int

    def __int__(self) -> int:
        return self.number


class _OpenEnum(type):
    """An enum whose members appear as they are asked for."""

    def __getattr__(cls, name: str) -> _Member:
        if name.startswith("_") or name.islower():
            raise AttributeError(name)
        member = _Member(name)
        member.number = len(vars(cls))
        setattr(cls, name, member)
        return member
