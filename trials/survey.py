"""Finds this interpreter's training software. Run as a program, it prints that, and `--import` tests it."""

import ctypes
import importlib
import inspect
import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path
from typing import Any

from .standins import te
from .standins.te.autotune_te_guard import is_bare

PACKAGES = {  # distribution: module
    "torch": "torch",
    "megatron-core": "megatron.core",
    "transformer-engine": "transformer_engine",
    "flash-attn": "flash_attn",
    "apex": "apex",
    "deep-ep": "deep_ep",
    "emerging-optimizers": "emerging_optimizers",
}
_MULTICAST_SUPPORTED = 132  # in cuda.h's CUdevice_attribute


def installed() -> dict[str, Any]:
    """Returns each package's version and path, and whether the stand-in kernels work. It imports none."""
    versions, paths = {"python": "{}.{}".format(*sys.version_info)}, {"python": sys.executable}
    for name, module in PACKAGES.items():
        with suppress(ImportError, ValueError):
            if (spec := util.find_spec(module)) and spec.origin:
                versions[name] = "unknown"  # A checkout on PYTHONPATH has no metadata.
                paths[name] = spec.origin.removesuffix("/__init__.py")
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    with suppress(OSError, KeyError):  # A checkout on the path may hide the installed release.
        source = Path(paths["megatron-core"], "package_info.py").read_text()
        numbers = re.findall(r"^(?:MAJOR|MINOR|PATCH) = (\d+)", source, re.MULTILINE)
        if len(numbers) == 3 and not versions["megatron-core"].startswith(release := ".".join(numbers)):
            paths["megatron-core"] += f"; that checkout is what runs, and its own version is {release}"
    why_not = te.why_unused()
    standin = {"version": None if why_not else versions["transformer-engine"], "why_not": why_not}
    if is_bare():  # The bare Python package has no kernels, so it is of no use on a GPU.
        versions.pop("transformer-engine")
    return {"versions": versions, "paths": paths, "te_standin": standin}


def imported() -> dict[str, Any]:
    """Imports the packages, and adds more `versions`, the errors of `broken` ones, and optional parts."""
    found: dict[str, Any] = installed() | {"broken": {}}

    def attempt(name: str, action: Callable[[], Any]) -> Any:
        try:
            return action() or True
        except Exception as error:
            found["broken"][name] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            return None

    if torch := attempt("torch", lambda: importlib.import_module("torch")):
        if torch.version.cuda:
            found["versions"]["cuda"] = torch.version.cuda
        if torch.distributed.is_available() and torch.distributed.is_nccl_available():
            found["versions"]["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        attempt("cuda", torch.cuda.init)
        found["multicast"] = has_multicast()
        if "transformer-engine" in found["versions"]:
            attempt("transformer-engine", lambda: importlib.import_module("transformer_engine.pytorch"))
        if core := attempt("megatron-core", lambda: importlib.import_module("megatron.core")):
            found["versions"]["megatron-core"] = core.__version__
            attempt("trainer", _check_builtin_trainer)
        extension = attempt("fusion", lambda: importlib.import_module("fused_weight_gradient_mlp_cuda"))
        found["fusion"] = bool(extension)
        if "deep-ep" in found["versions"]:
            deep_ep = attempt("deep-ep", lambda: importlib.import_module("deep_ep"))
            found["hybrid_ep"] = hasattr(deep_ep, "HybridEPBuffer")
    return found


def has_multicast() -> bool | None:
    """Asks CUDA's driver about the first GPU, as Transformer Engine does before it overlaps."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, answer = ctypes.c_int(), ctypes.c_int()
    failed = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDeviceGetAttribute(ctypes.byref(answer), _MULTICAST_SUPPORTED, device)
    )
    return None if failed else bool(answer.value)


def _check_builtin_trainer() -> None:
    """Tests Megatron's features and not its version, which may be a pre-release's or a fork's."""
    model = importlib.import_module(".builtin.model", __package__)
    importlib.import_module(".builtin.trainer", __package__)
    for built in (model.GPTModel, model.BertModel):
        if "vp_stage" not in inspect.signature(built).parameters:
            raise TypeError(f"{built.__name__} takes no vp_stage")


if __name__ == "__main__":
    print("\n" + json.dumps(imported() if "--import" in sys.argv else installed()))
