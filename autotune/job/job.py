"""Describes what stays fixed while the knobs are searched: the model, the hardware and the batch."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from autotune.errors import InputError
from autotune.job.correction import Correction
from autotune.job.documents import Documents, packed_share
from autotune.job.gpus import DEFAULT_GPU, Gpu, load_gpu
from autotune.job.lora import Lora
from autotune.models.model import Model
from autotune.models.quantization import RECIPES, Quantization, usual_fp8_format
from autotune.models.trunk import Size
from autotune.schema import Record
from autotune.units import GIB, format_gib, parse_size

MAX_GPUS = 2**20
GpuCount = Annotated[int, Field(gt=0, le=MAX_GPUS)]

# The values that `--precision` takes.
PRECISIONS = ("bf16", "fp16", "fp8", "fp8-delayed", "fp8-blockwise", "mxfp8", "nvfp4")
_FIRST_GPUS = {"tensorwise": (8.9, "Ada"), "delayed": (8.9, "Ada"), "blockwise": (9, "Hopper")}
_FIRST_GPUS |= {"mxfp8": (10, "Blackwell"), "nvfp4": (10, "Blackwell")}


class Job(Record):
    model: Model
    gpus: GpuCount
    gpu_type: str
    gpus_per_node: GpuCount
    seq_length: Size
    global_batch_size: Size
    optimizer: Literal["adam", "muon"] = "adam"
    # The last three run the layers' matrix products in 8 or 4 bits, and everything else in bf16.
    precision: Literal["bf16", "fp16", "fp8", "mxfp8", "nvfp4"] = "bf16"
    # used only if the precision is "fp8"
    fp8_recipe: Literal["tensorwise", "delayed", "blockwise"] = "tensorwise"
    lora: Lora | None = None
    packed: bool = False  # whether a row holds several documents, which do not attend to each other
    documents: Documents | None = None  # without them, every document is as long as the sequence
    correction: Correction | None = None  # from the log that a predicted study starts from
    gpu: Gpu  # the figures behind `gpu_type`, so that a stored job needs no other file

    @model_validator(mode="before")
    @classmethod
    def _describe_gpu(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        gpu = Gpu.parse(data.get("gpu") or load_gpu(str(data.get("gpu_type", DEFAULT_GPU))), "gpu")
        per_node = data.get("gpus_per_node")
        if per_node is None and isinstance(data.get("gpus"), int):
            per_node = min(data["gpus"], gpu.gpus_per_node)
        return data | {"gpu": gpu, "gpu_type": gpu.name, "gpus_per_node": per_node}

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_release(cls, data: Any) -> Any:
        """Marks a model that was stored without details, so that the defaults are not taken for its own."""
        model = data.get("model") if isinstance(data, dict) else None
        return data | {"model": {"details": {"recorded": False}} | model} if isinstance(model, dict) else data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.gpus % self.gpus_per_node:
            raise ValueError(
                f"{self.gpus} GPUs do not fill nodes of {self.gpus_per_node}. Set --gpus or --gpus-per-node."
            )
        positions = self.model.max_position_embeddings or 0
        if self.model.learned_positions and self.seq_length > positions:
            raise ValueError(
                f"The sequence length {self.seq_length} exceeds the {positions} learned positions "
                f"of {self.model.name}."
            )
        if self.optimizer == "muon" and self.precision == "fp16":
            raise ValueError("Megatron does not run Muon in fp16. Set --precision bf16.")
        if self.lora and self.optimizer == "muon":
            raise ValueError("autotune cannot predict LoRA with Muon. Use --optimizer adam.")
        if self.recipe and self.gpu_type != "cpu":
            capability, generation = _FIRST_GPUS[self.recipe]
            if self.gpu.compute_capability < capability:
                raise ValueError(
                    f"{self.precision_name} needs a GPU from {generation} on, which the "
                    f"{self.gpu_type} is not. "
                    "Set --gpu-type or --precision."
                )
            if self.recipe == "mxfp8" and self.gpu.compute_capability >= 12:
                raise ValueError(
                    f"Transformer Engine does not run mxfp8 on the {self.gpu_type}. "
                    "Set --gpu-type or --precision."
                )
        return self

    @property
    def dtype(self) -> Literal["bf16", "fp16"]:
        """The dtype of the weights, and of everything that is not quantized."""
        return "fp16" if self.precision == "fp16" else "bf16"

    @property
    def recipe(self) -> str | None:
        """Megatron's name for the quantization recipe, or None in bf16 and fp16."""
        return {"fp8": self.fp8_recipe, "mxfp8": "mxfp8", "nvfp4": "nvfp4"}.get(self.precision)

    @property
    def fp8_format(self) -> str:
        return usual_fp8_format(self.recipe or "")

    @property
    def quantization(self) -> Quantization | None:
        return RECIPES[self.recipe] if self.recipe else None

    @property
    def precision_name(self) -> str:
        """The precision as `--precision` spells it."""
        return f"fp8-{self.recipe}" if self.recipe in ("delayed", "blockwise") else self.precision

    @property
    def nodes(self) -> int:
        return self.gpus // self.gpus_per_node

    @property
    def fine_tunes(self) -> bool:
        """Whether this is a language model with LoRA or packed rows, which only fine-tuning recipes have."""
        return (self.packed or self.lora is not None) and not self.model.masked_lm

    @property
    def document_lengths(self) -> tuple[int, ...]:
        """Equally likely lengths of a document, once it is cut to the sequence length."""
        return self.documents.cut_to(self.seq_length) if self.documents else (self.seq_length,)

    @property
    def mean_length(self) -> float:
        return sum(self.document_lengths) / len(self.document_lengths)

    @property
    def real_share(self) -> float:
        """The share of the rows' tokens that are not padding."""
        if self.packed:
            return packed_share(self.document_lengths, self.seq_length)
        return self.mean_length / self.seq_length

    def mean_over_tokens(self, measure: Callable[[int], float]) -> float:
        """Returns the mean over the real tokens of a figure that depends on their document's length."""
        lengths = self.document_lengths
        if len(lengths) == 1:
            return measure(*lengths)
        return sum(length * measure(length) for length in lengths) / sum(lengths)

    def tokens_per_s_per_gpu(self, step_time_s: Any) -> Any:
        """Converts a step time, or an array of step times, to a throughput that counts padding."""
        return self.global_batch_size * self.seq_length / self.gpus / step_time_s

    def mfu(self, tokens_per_s_per_gpu: float) -> float:
        """Returns the model's FLOPs utilisation, relative to the GPU's peak at the job's precision."""
        peak = self.gpu.tflops(self.quantization.bits if self.quantization else 16) * 1e12
        return tokens_per_s_per_gpu * self.training_flops / peak

    @property
    def training_flops(self) -> float:
        """The FLOPs of the two passes for each token of a row. Padding needs none."""
        model = self.model
        flops = self.mean_over_tokens(model.training_flops)
        if self.lora:  # Of a frozen weight's three products, the one for its gradient is left out.
            flops -= model.training_flops(1) / 3  # One token alone has next to no attention.
        return self.real_share * flops

    @property
    def trainable_parameters(self) -> int:
        return (
            self.lora.parameters(self.model)
            if self.lora
            else self.model.parameters + self.model.mtp_parameters
        )

    def budget_gib(self, size: str) -> float:
        """Converts a memory budget that the user typed, like 72GiB or 90%, to GiB."""
        card_gib = self.gpu.memory_gib
        gib = parse_size(size, whole=card_gib * GIB) / GIB
        # CUDA reports a little less than the marketed size, so 80GiB on an 80 GB card means all of it.
        if gib > card_gib * 1.03:
            raise InputError(
                f"The memory budget of {size} is more than the {format_gib(card_gib)} of one {self.gpu_type}."
            )
        return min(gib, card_gib)

    def step_time_s(self, tokens_per_s_per_gpu: float) -> float:
        return self.tokens_per_s_per_gpu(1.0) / tokens_per_s_per_gpu

    def __str__(self) -> str:
        return (
            f"{self.model.name} on {self.gpus} x {self.gpu_type}, "
            f"sequence {self.seq_length}, global batch {self.global_batch_size}"
            + ("" if self.precision == "bf16" else f", {self.precision_name}")
            + (", text only, without the vision tower" if self.model.details.text_only else "")
            + (", packed" if self.packed else "")
            + (f", documents of {self.mean_length:,.0f} tokens on average" if self.documents else "")
            + (f", {self.lora}" if self.lora else "")
        )
