"""GPU types: the shipped ones in `gpus.yaml`, or one that a user describes."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from autotune.errors import InputError, unknown_name
from autotune.files import parse_mapping, read_mapping
from autotune.schema import Record, check_format, normal_key

DEFAULT_GPU = "h100-80gb"
Share = Annotated[float, Field(gt=0, le=1)]
MOST_MEMORY_GIB = 2048
MIG_SLICES = 7
# In a product's name, a variant makes it another GPU type, and a filler word makes no difference.
_VARIANTS = {"pcie", "nvl", "ada"}
_FILLER = re.compile(r"nvidia|geforce|amd|instinct|generation|oam|sxm\d?|hbm\w*")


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
    inter_node_bandwidth: PositiveFloat
    host_bandwidth: PositiveFloat
    gpus_per_host_link: PositiveInt = 2  # the GPUs behind one PCIe switch, which share `host_bandwidth`
    # The fractions of `bf16_tflops` that the largest kernels sustain through a training run.
    matmul_efficiency: Share = 0.7
    attention_efficiency: Share = 0.6
    quantized_efficiency: Share = 0.6  # the same fraction of the fp8 or fp4 rate
    host_speed: PositiveFloat = 1.0  # how fast the host launches kernels, relative to a usual server
    extra_memory_gib: NonNegativeFloat = 0.0  # what the driver and NCCL take beyond the usual amount
    compute_capability: PositiveFloat = 9.0
    multiprocessors: PositiveInt = 132
    gpus_per_node: PositiveInt = 8
    nvlink_domain: PositiveInt | None = None  # the GPUs on one NVLink fabric, if that spans several nodes
    multicast: bool | None = None  # what the device reports; if left out, it is inferred from the links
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
        return self.compute_capability >= 9 and self.intra_node_bandwidth >= 200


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
    words = {word for word in _words(name) if not _FILLER.fullmatch(word)}
    for gpu in _family(words):
        sold_as = {f"{size}gb" for size in range(round(gpu.memory_gib), round(1.1 * gpu.memory_gib) + 1)}
        if words <= _words(gpu.name) | sold_as:
            return gpu
    raise InputError(
        f"{unknown_name('GPU type', name, _shipped())} For another GPU, pass a file with the nearest type "
        "and what differs, such as `like: h100` and `memory_gib: 63.4`."
    )


def _words(product_name: str) -> set[str]:
    return set(re.split(r"[\s_-]+", re.sub(r"rtx[\s_-]+", "rtx", product_name.strip().lower())))


def _family(words: set[str]) -> list[Gpu]:
    """Returns the shipped types that have the chip and the board variant in a product's name."""
    keys = [key for key in _shipped() if key.split("-")[0] in words]
    return [_shipped_gpu(key) for key in keys if _words(key) & _VARIANTS == words & _VARIANTS]


def _read_gpu(path: Path) -> Gpu:
    figures = {normal_key(key): value for key, value in read_mapping(path).items()}
    check_format(figures, 1, path)
    figures.pop("format", None)
    like = _shipped_gpu(str(figures.pop("like"))).model_dump() if "like" in figures else {}
    return Gpu.parse(like | {"name": path.stem, "source": ""} | figures, path)


def match_gpu(product_name: str, memory_gib: float) -> Gpu | None:
    """Returns the shipped type nearest to a device, with that device's own memory size."""
    whole, _, profile = product_name.lower().partition(" mig ")
    if (slices := re.match(r"(\d)g\S*", profile)) and (gpu := next(iter(_family(_words(whole))), None)):
        share = int(slices[1]) / MIG_SLICES
        rates = ("bf16_tflops", "fp8_tflops", "fp4_tflops", "memory_bandwidth")
        return gpu.but(
            name=f"{gpu.name}-mig-{slices[0]}",
            memory_gib=round(memory_gib, 2),
            multiprocessors=round(share * gpu.multiprocessors),
            multicast=False,
            **{rate: share * getattr(gpu, rate) for rate in rates if getattr(gpu, rate)},
        )
    family = _family(_words(whole))
    nearest = min(family, key=lambda gpu: abs(gpu.memory_gib - memory_gib) // 4, default=None)
    return nearest.but(memory_gib=round(memory_gib, 2)) if nearest else None
