"""A config: one value for each knob."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, get_args

from autotune.job.job import Job
from autotune.knobs.activations import ActivationKnobs
from autotune.knobs.experts import ExpertKnobs
from autotune.knobs.graphs import GraphKnobs
from autotune.knobs.kernels import KernelKnobs
from autotune.knobs.knob import Knob, KnobGroup, spell_value
from autotune.knobs.optimizer import OptimizerKnobs
from autotune.knobs.parallelism import ParallelismKnobs
from autotune.knobs.pipeline import PipelineKnobs
from autotune.knobs.split import layout_chunks
from autotune.knobs.state import StateKnobs
from autotune.schema import known_keys


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(
    KernelKnobs,
    GraphKnobs,
    PipelineKnobs,
    StateKnobs,
    OptimizerKnobs,
    ActivationKnobs,
    ExpertKnobs,
    ParallelismKnobs,
):
    """The defaults are Megatron-LM's, except that the distributed optimizer is on and the loader's mask off.

    A dataclass lists its last base's fields first, so the parallel sizes lead.
    """

    def __post_init__(self) -> None:
        # Megatron reads these spellings as the same config.
        layout, stages = self.pipeline_model_parallel_layout, self.pipeline_model_parallel_size
        if layout and stages > 1 and self.virtual_pipeline_model_parallel_size is None:
            object.__setattr__(
                self, "virtual_pipeline_model_parallel_size", len(layout_chunks(layout)) // stages or 1
            )
        if self.virtual_pipeline_model_parallel_size == 1:
            object.__setattr__(self, "virtual_pipeline_model_parallel_size", None)
        if self.recompute_granularity == "selective" and self.recompute_modules is None:
            object.__setattr__(self, "recompute_modules", KNOBS["recompute_modules"].null_means)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Config:
        """Reads users' spellings of names and values. Knobs that are left out take their defaults."""
        return cls(**{k: KNOBS[k].parse(v) for k, v in known_keys(dict(values), KNOBS, "knob").items()})

    def to_dict(self) -> dict[str, Any]:
        """Returns every knob as plain data."""
        return {
            name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()
        }

    def but(self, **changes: Any) -> Config:
        return dataclasses.replace(self, **changes)

    def changes(self, other: Config | None = None) -> dict[str, Any]:
        """Returns the knobs that differ from `other`, or from their defaults."""
        base = vars(other or Config())
        return {name: value for name, value in vars(self).items() if value != base[name]}

    def data_parallel_size(self, job: Job) -> int:
        model_parallel = self.tensor_model_parallel_size * self.pipeline_model_parallel_size
        return job.gpus // (model_parallel * self.context_parallel_size)

    def micro_batches(self, job: Job) -> int:
        """Returns the number of micro batches in one step."""
        return job.global_batch_size // (self.micro_batch_size * self.data_parallel_size(job))

    @property
    def overlaps_sends(self) -> bool:
        """Says whether pipeline sends really overlap compute, which only the interleaved schedule can do."""
        return self.overlap_p2p_comm and self.virtual_pipeline_model_parallel_size is not None

    @property
    def offloads(self) -> bool:
        """Says whether it keeps activations or the optimizer's state in host memory."""
        activations = self.cpu_offloading_num_layers or self.fine_grained_activation_offloading
        return bool(activations or self.optimizer_cpu_offload)

    def env(self, job: Job) -> dict[str, str]:
        """Returns the environment that this config needs, in trials and in production."""
        return {name: value for knob in KNOBS.values() for name, value in knob.env(self, job).items()}

    def precision_warnings(self, job: Job) -> list[str]:
        """Returns a warning for each knob that lowers the precision of training."""
        changed = (KNOBS[name] for name in self.changes())
        return [knob.warning.format(job=job) for knob in changed if knob.numerics == "lower precision"]

    @property
    def lowers_precision(self) -> bool:
        return any(KNOBS[name].numerics == "lower precision" for name in self.changes())

    @property
    def unvalidated(self) -> list[str]:
        """The knobs that this config sets, and whose predicted effect has not been validated on GPUs."""
        return [name for name in self.changes() if not KNOBS[name].validated]

    @property
    def held(self) -> dict[str, Any]:
        """The held knobs that are not at their defaults."""
        return {name: value for name, value in self.changes().items() if KNOBS[name].held}

    def __str__(self) -> str:
        return self.label(beside=self)

    def label(self, beside: Config | None) -> str:
        """Returns a short name, like `tp2 mbs4 sp recompute:block:12 bf16-grads`.

        A held knob is named only if it differs in `beside`, since a study's configs nearly always share it.
        """
        differing, words = self.changes(beside), []
        for name, value in vars(self).items():
            knob = KNOBS[name]
            if knob.held and name not in differing:
                continue
            if value != knob.default or name == "micro_batch_size":
                words.append(knob.label.format(knob.summary(value) if knob.summary else spell_value(value)))
            elif knob.held:
                words.append(f"{name}={spell_value(value)}")
        return " ".join(filter(None, words)).replace(" :", ":")


KNOBS: dict[str, Knob] = {
    field.name: dataclasses.replace(field.metadata["knob"], name=field.name)
    for field in dataclasses.fields(Config)
}


def knobs_in(*groups: KnobGroup) -> list[Knob]:
    """Returns the knobs of these groups, or of all groups, in the order in which their rules apply."""
    return [knob for group in groups or get_args(KnobGroup) for knob in KNOBS.values() if knob.group == group]


def knob_names(*groups: KnobGroup) -> list[str]:
    return [knob.name for knob in knobs_in(*groups)]
