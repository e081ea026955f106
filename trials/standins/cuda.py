"""Lets Megatron-Core run on CPU ranks or on meta tensors.

Megatron's own code runs unchanged. What changes is PyTorch's answer when that code asks for CUDA.
"""

import contextlib
import functools
import logging
import os
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..errors import note_made_up_value
from ..hooks import after_import, around
from . import deep_ep, experts, graphs, mixers
from .te.kernel import patch

_FACTORIES = (
    *("arange", "as_tensor", "empty", "empty_like", "eye", "full", "full_like", "ones", "ones_like"),
    *("rand", "randint", "randn", "tensor", "zeros", "zeros_like"),
)
_FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp."
_pytorch_attention = functional.scaled_dot_product_attention


@functools.cache
def run_on_cpu() -> torch.device:
    _multiply_in_fp32()
    # gloo's polling threads spin when they pre-empt the thread that holds their lock. Threads inherit this
    # policy, under which waking up pre-empts nobody.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # The interleaved schedule swaps out a tensor's data as soon as its send is queued. NCCL holds on to the
    # memory; gloo holds only the tensor, so it gets one of its own.
    isend = dist.isend

    def isend_safely(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        return isend(tensor.detach(), *arguments, **options)

    patch(dist, isend=isend_safely)
    patch(dist.distributed_c10d, isend=isend_safely)
    around(dist.ProcessGroup, "allgather_into_tensor_coalesced", _gather_bytes)
    after_import(_FSDP + "param_and_grad_buffer", _scale_then_sum)
    return _replace_cuda(torch.device("cpu"))


def _gather_bytes(original: Callable[..., Any], group: Any, outputs: Any, inputs: Any, *rest: Any) -> Any:
    """gloo joins the tensors of one call, which garbles bf16 weights that travel with fp8 ones."""
    outputs, inputs = ([tensor.view(-1).view(torch.uint8) for tensor in side] for side in (outputs, inputs))
    return original(group, outputs, inputs, *rest)


def _scale_then_sum(module: Any) -> None:
    """FSDP has NCCL scale the gradients as it sums them, which gloo cannot."""

    def prepare(
        original: Callable[..., Any], gradients: Any, scale: Any, config: Any, *rest: Any, **more: Any
    ) -> Any:
        config.gradient_reduce_div_fusion = False
        return original(gradients, scale, config, *rest, **more)

    around(module, "gradient_reduce_preprocessing", prepare)


def join_on_meta(rank: int, ranks: int, fused_attention: bool) -> torch.device:
    """Makes this process stand for one rank of many. Tensors have true sizes and no values."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("cpu:fake,meta:fake", rank=rank, world_size=ranks, store=FakeStore())
    attention = _fused_meta_attention if fused_attention else _pytorch_attention
    patch(functional, scaled_dot_product_attention=attention)
    return _run_on_meta()


@functools.cache
def _run_on_meta() -> torch.device:
    def all_gather_object(gathered: list[Any], mine: Any, group: Any = None) -> None:
        gathered[:] = [mine] * len(gathered)

    def new_group(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Any other backend would wait for ranks that do not exist."""
        return original(*arguments, **options | {"backend": None, "pg_options": None})

    patch(dist, all_gather_object=all_gather_object)
    # Megatron tells by their addresses whether tensors share a storage, and meta tensors would all have 0.
    patch(torch.UntypedStorage, data_ptr=lambda storage: storage._cdata)
    around(dist, "new_group", new_group)
    around(dist.distributed_c10d, "new_group", new_group)
    # Without Apex, Megatron's gradient norm is torch.tensor(list of norms), which reads values unseen.
    tensor = torch.tensor
    patch(
        torch,
        tensor=lambda data, *rest, **options: tensor(
            tree_map_only(torch.Tensor, float, data), *rest, **options
        ),
    )
    with contextlib.suppress(AttributeError):  # It uses PyTorch's private names, and only saves time.
        _prefer_compiled_shapes()
    _Valueless().__enter__()
    device = _replace_cuda(torch.device("meta"))
    deep_ep.install()
    graphs.install()
    # This reads what the other ranks hold, and they do not exist.
    after_import(
        _FSDP + "uneven_dtensor", lambda module: patch(module, validate_uneven_dtensor=lambda _: None)
    )
    after_import("megatron.core.optimizer.optimizer", _never_overflow)
    after_import(
        "megatron.core.tensor_parallel.random",
        lambda module: patch(module, _get_share_storage=lambda: _share_storage),
    )
    return device


def _share_storage(emptied: torch.Tensor, rebuilt: torch.Tensor) -> None:
    """Gives a tensor that recompute has emptied the storage of its rebuilt copy.

    Megatron would compile its own version, which takes half a minute. Like that one, this keeps the rebuilt
    data alive, and allocates nothing that a trace would count.
    """
    storage = emptied.untyped_storage()
    torch._C.StorageBase.resize_(storage, rebuilt.untyped_storage().nbytes())  # type: ignore[attr-defined]
    patch(storage, shared=rebuilt.untyped_storage())


def _never_overflow(module: Any) -> None:
    """Makes Megatron's optimizer find no overflow on meta tensors.

    In fp16, a made-up count of overflows would skip every update.
    """

    def check(original: Callable[..., bool], optimizer: Any) -> bool:
        original(optimizer)
        return False

    around(module.MixedPrecisionOptimizer, "_unscale_main_grads_and_check_for_nan", check)


@functools.cache
def _prefer_compiled_shapes() -> torch.library.Library:
    """PyTorch works out most shapes in Python, even where it has C++ for that which is far faster.

    The cache keeps the library, and so its kernels, alive.
    """
    in_python = import_module("torch._meta_registrations")._meta_lib_dont_use_me_use_register_meta
    kernels = {}
    for key in in_python._op_impls:  # like "aten/add.Tensor/Meta"
        name, _, overload = key.split("/")[1].partition(".")
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        kernels[operator] = operator.py_kernels[torch._C.DispatchKey.Meta]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    in_python._destroy()
    library = torch.library.Library("aten", "IMPL", "Meta")
    for operator, kernel in kernels.items():
        if not has_kernel(operator.name(), "Meta"):
            library.impl(operator, kernel)
    return library


def _replace_cuda(device: torch.device) -> torch.device:
    def here(place: Any) -> Any:
        cuda = type(place) is int or (isinstance(place, str | torch.device) and "cuda" in str(place))
        return device if cuda else place

    def redirected(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if "device" in options:
                options["device"] = here(options["device"])
            return function(*arguments, **options)

        return call

    # Wrappers, since a TorchFunctionMode slows every operator and is off during the backward pass.
    of_weights = [getattr(torch, name) for name in ("empty", "full", "ones", "rand", "randn", "zeros")]
    for name in _FACTORIES:
        setattr(torch, name, redirected(getattr(torch, name)))
    # `with torch.device("meta")` finds the factories by name, and would miss the wrapped ones. A user's own
    # layers would then really be allocated. Tables of indices stay on the CPU, since code reads their values.
    _device_constructors().update(of_weights)
    patch(torch.Tensor, new_empty=redirected(torch.Tensor.new_empty))
    to, type_name = redirected(torch.Tensor.to), torch.Tensor.type

    def move(self: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        # A block-scaled tensor moves itself to the GPU to dequantize, and would dequantize to be moved.
        if not arguments and options.keys() == {"device"} and here(options["device"]) == self.device:
            return self
        return to(self, *map(here, arguments), **options)

    patch(
        torch.Tensor,
        to=move,
        cuda=lambda self, *_, **__: to(self, device),
        type=lambda self, *arguments: (
            type_name(self, *arguments) if arguments else f"torch.cuda.{type_name(self).split('.')[-1]}"
        ),
    )
    patch(
        torch.cuda,
        current_device=lambda: 0,
        synchronize=lambda *_: None,
        is_current_stream_capturing=lambda: False,
        stream=lambda _: contextlib.nullcontext(),
        set_stream=lambda _: None,
        **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), _Stream),
    )
    # The CPU's generator plays the GPU's, so that recompute replays the same dropout.
    generator = torch.default_generator
    for module in (torch.cuda, torch.cuda.random):
        patch(module, get_rng_state=lambda *_, **__: generator.get_state(), manual_seed=generator.manual_seed)
    patch(torch.cuda, default_generators=(generator,), _lazy_call=lambda call, **_: call())
    experts.install(device)
    mixers.install(device)
    logging.getLogger("megatron.core.tensor_parallel.random").setLevel(logging.ERROR)
    patch(torch, compile=lambda function=None, **_: function or (lambda function: function))
    return device


class _Stream:
    """A stream or an event. Work on a CPU is done when its call returns, so there is nothing to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __enter__(self) -> None: ...

    def __exit__(self, *_: Any) -> None: ...

    def record_event(self, *_: Any) -> "_Stream":
        return self

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None


@functools.cache
def _multiply_in_fp32() -> torch.library.Library:
    """Most CPUs multiply 16-bit numbers many times slower. A kernel's fp32 copies are not tracked.

    The cache keeps the library, and so its kernels, alive.
    """

    def widened(operator: Any) -> Callable[..., torch.Tensor]:
        def kernel(*tensors: torch.Tensor, **scales: Any) -> torch.Tensor:
            dtype = tensors[-1].dtype
            wide = [tensor.float() if dtype.itemsize == 2 else tensor for tensor in tensors]
            return operator.out(*wide, **scales, out=wide[-1].new_empty(0)).to(dtype)

        return kernel

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of any replaced kernel
        for name in ("mm", "bmm", "addmm", "baddbmm"):
            library.impl(name, widened(getattr(torch.ops.aten, name)), "CPU")
    return library


def _fused_meta_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    **_: Any,
) -> torch.Tensor:
    """Runs attention with a fused kernel, which keeps no scores.

    On meta tensors PyTorch picks the kernel that keeps the s x s matrix, which no device would run.
    """
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return attend(query, key, value, is_causal=is_causal, attn_mask=mask)[0]


class _Valueless(TorchDispatchMode):
    """Answers what meta tensors cannot: the value of a scalar, and collectives."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            note_made_up_value()
            return 1.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 1
        if func is torch.ops.aten.equal.default and args[0].is_meta:
            note_made_up_value()
            return args[0].shape == args[1].shape
        if func is torch.ops.aten.normal_.default and args[0].is_meta:  # PyTorch's own is slow.
            return args[0]
        if func.namespace == "c10d":
            work = torch._C._distributed_c10d.FakeWork().boxed()
            return work if len(func._schema.returns) == 1 else (args[0], work)
        return func(*args, **(kwargs or {}))
