"""GPU types: the shipped ones in `gpus.yaml`, or one that a user describes."""

import math
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from autotune.errors import InputError, unknown_name
from autotune.files import parse_mapping, read_mapping
from autotune.schema import Record, check_format, normal_key

DEFAULT_GPU = "h100-80gb"
Share = Annotated[float, Field(gt=0, le=1)]
MOST_MEMORY_GIB = 2048
MIG_SLICES = 7
OTHER_BOARD = (
    0.1  # a device whose memory differs from its type's by this fraction is another board of that chip
)
# In a product's name, a variant makes it another GPU type, and a filler word makes no difference.
_VARIANTS = {"pcie", "nvl", "ada", "server", "workstation", "maxq"}
# The last few are the driver's suffixes for a board's cooling, and for a whole GPU in a virtual machine.
_FILLER = re.compile(
    r"nvidia|tesla|geforce|amd|instinct|blackwell|generation|edition|oam|sxm\d?|hbm\w*|ac|pc|hf|vf"
)
# The driver's spellings that differ from the names of the shipped types.
_SPELLINGS = {
    r"rtx ?pro ": "rtxpro",
    r"rtx ": "rtx",
    r"max q( workstation)?": "maxq",
    r"gh200 144g\b": "gh200 144gb",
    r"gh200 (120|240|480)gb": "gh200 96gb",  # That is the size of the processor's memory.
    r"h20 3e": "h20 141gb",
    r"mi250x ?/ ?mi250": "mi250x",
    r"\bmi(325|355)\b": r"mi\1x",
}


class Gpu(Record):
    """A GPU type and its links. Bandwidths are in GB/s per GPU, in one direction."""

    name: str
    memory_gib: PositiveFloat  # what CUDA reports, a little under the marketed size
    bf16_tflops: PositiveFloat  # without sparsity
    # If these are left out, each halving of the bits doubles the rate.
    fp8_tflops: PositiveFloat | None = None
    fp4_tflops: PositiveFloat | None = None
    memory_bandwidth: PositiveFloat
    intra_node_bandwidth: PositiveFloat
    # Without a switch, `intra_node_bandwidth` is divided among direct links to this many other GPUs.
    direct_peers: PositiveInt | None = None
    inter_node_bandwidth: PositiveFloat
    host_bandwidth: PositiveFloat
    gpus_per_host_link: PositiveInt = 2  # the GPUs behind one PCIe switch, which share `host_bandwidth`
    # The fractions of `bf16_tflops` that the largest kernels sustain through a training run.
    matmul_efficiency: Share = 0.7
    attention_efficiency: Share = 0.6
    quantized_efficiency: Share = 0.6  # the same fraction of the fp8 or fp4 rate
    # Where those fractions come from, if they were fitted to no run on this GPU.
    borrowed_from: str | None = None
    host_speed: PositiveFloat = 1.0  # how fast the host launches kernels, relative to a usual server
    extra_memory_gib: NonNegativeFloat = 0.0  # what the driver and NCCL take beyond the usual amount
    compute_capability: PositiveFloat = 9.0
    multiprocessors: PositiveInt = 132
    gpus_per_node: PositiveInt = 8
    nvlink_domain: PositiveInt | None = None  # the GPUs on one NVLink fabric, if that spans several nodes
    multicast: bool | None = None  # what the device reports; if left out, it is inferred from the links
    vendor: Literal["nvidia", "amd"] = "nvidia"
    source: str = ""

    @field_validator("memory_gib")
    @classmethod
    def _in_gib(cls, memory: float) -> float:
        if memory > MOST_MEMORY_GIB:
            raise ValueError(
                f"{memory:g} looks like MiB, as nvidia-smi prints it. That is {memory / 1024:.1f} GiB."
            )
        return memory

    def tflops(self, bits: int) -> float:
        """Returns the dense TFLOPS of matrix products of 16-, 8- or 4-bit numbers."""
        return {8: self.fp8_tflops, 4: self.fp4_tflops}.get(bits) or self.bf16_tflops * 16 / bits

    @property
    def has_multicast(self) -> bool:
        """Multicast needs Hopper or later and an NVSwitch, which we infer from the speed of the links."""
        if self.multicast is not None:
            return self.multicast
        return self.compute_capability >= 9 and self.intra_node_bandwidth >= 200 and not self.direct_peers


@cache
def _shipped() -> dict[str, Any]:
    return parse_mapping(Path(__file__).with_name("gpus.yaml").read_text("utf-8"), "gpus.yaml")


def load_gpu(name: str) -> Gpu:
    """Loads a shipped GPU type by its name, in any letter case, or a user's type from a YAML file."""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".yaml", ".yml", ".json") or path.is_file():
        return _read_gpu(path)
    return _shipped_gpu(name)


def _shipped_gpu(name: str) -> Gpu:
    wanted = re.sub(r"[\s_]+", "-", name.strip().lower())
    for key, figures in _shipped().items():
        if wanted in (key, key.split("-")[0], key.removesuffix("gb")):
            return Gpu.parse(figures | {"name": key})
    # The name may also be the product name that nvidia-smi prints.
    if named := _named(name):
        return named[0]
    raise InputError(
        f"{unknown_name('GPU type', name, _shipped())} For another GPU, pass a file with the nearest type "
        "and what differs, such as `like: h100` and `memory_gib: 63.4`."
    )


def _words(product_name: str) -> set[str]:
    name = re.sub(r"[\s_-]+", " ", product_name.lower())
    for spelling, ours in _SPELLINGS.items():
        name = re.sub(spelling, ours, name)
    return {word for word in name.split() if not _FILLER.fullmatch(word)}


def _named(product_name: str) -> list[Gpu]:
    """Returns the shipped types that account for every word of a product's name, and have its variant."""
    words, named = _words(product_name), []
    for key, figures in _shipped().items():
        own, memory = _words(key), figures["memory_gib"]
        sold_as = {f"{size}gb" for size in range(round(memory), round(1.1 * memory) + 1)}
        if key.split("-")[0] in words and own & _VARIANTS <= words <= own | sold_as:
            named.append(Gpu.parse(figures | {"name": key}))
    return named


def _read_gpu(path: Path) -> Gpu:
    figures = {normal_key(key): value for key, value in read_mapping(path).items()}
    check_format(figures, 1, path)
    figures.pop("format", None)
    like = _shipped_gpu(str(figures.pop("like"))).model_dump() if "like" in figures else {}
    if "matmul_efficiency" in figures:
        figures.setdefault("borrowed_from", None)
    elif not like:
        figures.setdefault("borrowed_from", "a typical GPU")
    elif figures.get("bf16_tflops", like["bf16_tflops"]) != like["bf16_tflops"]:  # It is another chip.
        figures.setdefault("borrowed_from", like["borrowed_from"] or like["name"])
    return Gpu.parse(like | {"name": path.stem, "source": ""} | figures, path)


def gpu_of_size(memory_gib: float) -> Gpu:
    """Guesses a GPU's type from its memory. The default type comes first, and any type gets that size."""
    types = [_shipped_gpu(name) for name in (DEFAULT_GPU, *_shipped())]
    similar = [gpu for gpu in types if math.isclose(gpu.memory_gib, memory_gib, rel_tol=0.03)]
    return (similar or types)[0].but(memory_gib=memory_gib)


def match_gpu(product_name: str, memory_gib: float) -> Gpu | None:
    """Returns the shipped type that a device is, with that device's own memory size."""
    whole, _, profile = product_name.lower().partition(" mig ")
    if (slices := re.match(r"(\d)g\S*", profile)) and (gpu := next(iter(_named(whole)), None)):
        share = int(slices[1]) / MIG_SLICES
        rates = ("bf16_tflops", "fp8_tflops", "fp4_tflops", "memory_bandwidth")
        return gpu.but(
            name=f"{gpu.name}-mig-{slices[0]}",
            memory_gib=round(memory_gib, 2),
            multiprocessors=round(share * gpu.multiprocessors),
            multicast=False,
            borrowed_from=gpu.borrowed_from or gpu.name,
            **{rate: share * getattr(gpu, rate) for rate in rates if getattr(gpu, rate)},
        )
    nearest = min(_named(whole), key=lambda gpu: abs(gpu.memory_gib - memory_gib) // 4, default=None)
    if nearest and abs(nearest.memory_gib / memory_gib - 1) > OTHER_BOARD:
        nearest = nearest.but(borrowed_from=nearest.borrowed_from or nearest.name)
    return nearest.but(memory_gib=round(memory_gib, 2)) if nearest else None
