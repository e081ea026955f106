"""The sentences that tell a user what a prediction assumes, and what has not been validated."""

from collections.abc import Iterator

from autotune.job.gpus import Gpu
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.models.blocks.experts import EARLY_SPREAD, SETTLED_SPREAD
from autotune.models.costs import Sharding
from autotune.predictor.error_bands import COVERAGE, likely_ranges
from autotune.predictor.overhead_memory import ROUTING_MARGIN
from autotune.predictor.predict import predict_config
from autotune.records.result import Result
from autotune.units import format_gib


def routing_imbalance(job: Job, config: Config) -> dict[str, float] | None:
    """Returns the assumed tokens of the busiest rank's experts, as a multiple of the mean."""
    experts, sharding = job.model.moe, Sharding(ep=config.expert_model_parallel_size)
    spreads = {"step_time": SETTLED_SPREAD, "peak_memory": EARLY_SPREAD}
    if experts is None:
        return None
    return {figure: float(experts.imbalance(sharding, spread)) for figure, spread in spreads.items()}


def likely_range(job: Job, predicted: Result) -> Iterator[str]:
    if ranges := likely_ranges(job, job.step_time_s(predicted.speed), predicted.memory):
        (slow, fast), (lean, full) = ranges["tokens_per_s_per_gpu"], ranges["peak_memory_gib"]
        yield (
            f"Expect {slow:,.0f} to {fast:,.0f} tokens/s/GPU, and {format_gib(lean)} to {format_gib(full)}. "
            f"About {COVERAGE:.0%} of published runs fell this close to their prediction."
        )


def gpu_caveats(gpu: Gpu) -> Iterator[str]:
    if gpu.borrowed_from:
        yield (
            f"The efficiencies of {gpu.name} come from {gpu.borrowed_from}, not from runs on this GPU, so "
            "its error band is wider. `autotune calibrate` fits them to your own runs."
        )
    if gpu.vendor == "amd":
        yield (
            "AMD GPUs are predicted only. autotune's trials, rules and exports are written for CUDA, "
            "and have not been tested with ROCm."
        )


def assumptions(job: Job, config: Config) -> Iterator[str]:
    yield from gpu_caveats(job.gpu)
    moe, imbalance = job.model.moe, routing_imbalance(job, config)
    if moe and moe.moe_router_force_load_balancing:
        yield (
            "Routing is forced to be even, as in a benchmark. Real training is slower and needs more memory."
        )
    elif imbalance and imbalance["peak_memory"] > 1:
        yield (
            f"Routing is uneven. The prediction gives the busiest rank {imbalance['step_time']:.2f} times "
            f"its share of tokens, and leaves memory for {imbalance['peak_memory']:.2f} times its share."
        )
    if moe and job.fine_tunes:
        yield (
            "Published fine-tuning runs with experts were slower than predicted, some of them several times. "
            "Measure the speed before you rely on it."
        )
    if config.unvalidated:
        names = ", ".join(config.unvalidated)
        yield f"The effect of {names} has not been validated on GPUs. Measure it before you rely on it."


def measured_routing(job: Job, config: Config, software: Software, seen: float | None) -> Iterator[str]:
    """Yields a sentence on how uneven the trials' routing was, and on the memory that worse routing needs."""
    assumed = (routing_imbalance(job, config) or {}).get("peak_memory", 1)
    if seen is None or assumed == 1:
        return
    sentence = f"In the trials, the busiest rank's experts got {seen:.2f} times their share of tokens."
    margin = predict_config(job, config, software).memory_gib.get(ROUTING_MARGIN, 0)
    if seen < assumed and margin:
        more = format_gib(margin * (assumed - seen) / (assumed - 1))
        sentence += f" Early in training this can reach {assumed:.2f} times, so keep about {more} free."
    yield sentence
