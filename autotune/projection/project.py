"""Projects what a proxy measured on a few GPUs to the full job.

The predictor prices both. Its error on the proxy is split over the possible causes, and the job inherits each
cause as far as it depends on it. Whatever the proxy hardly depends on stays uncertain, and widens the bands.
"""

import math
from collections.abc import Iterator

import numpy as np

from autotune.error_model import RateFit, Timing, sensitivity
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.arrays import Floats
from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.predictor.predict import predict_config, update_costs
from autotune.predictor.rates import step_time_s
from autotune.projection.proxy import Proxy
from autotune.records.result import Projection, Result
from autotune.records.study import Setup
from autotune.units import GIB

# These relative standard deviations are assumed, since no published run has both a proxy and its full job.
FORMULA_SPREAD = 0.008  # in the step time, for each doubling of the GPUs or of the layers
MEMORY_SPREADS = np.array([0.01, 0.1, 0.002])  # in the model's state, transient memory and fixed workspaces
UNKNOWN_MODEL = 3  # multiplies the formulas' spreads when a script has settings that they leave out
BAND = 1.645  # this many standard deviations cover nine cases in ten
# What each parallel size counts, as the list of unexercised parts names it.
_GROUPS = {
    "pipeline_model_parallel_size": "pipeline stages",
    "tensor_model_parallel_size": "tensor-parallel ranks",
    "context_parallel_size": "context-parallel ranks",
    "expert_model_parallel_size": "expert-parallel ranks",
    "expert_tensor_parallel_size": "expert-tensor-parallel ranks",
    "virtual_pipeline_model_parallel_size": "virtual pipeline stages",
}


def project(setup: Setup, config: Config, proxy: Proxy, measured: Result) -> Result:
    job, software = setup.job, setup.software
    blank = Result(evidence="projected", backend=measured.backend, device=measured.device)
    if failure := measured.failure:
        return blank.but(failure=failure)
    assert measured.step_time_s
    real, small = predict_config(job, config, software), predict_config(*proxy, software)
    scale = job.gpus / proxy.job.gpus * max(job.model.num_layers / proxy.job.model.num_layers, 1)
    weakness = UNKNOWN_MODEL if setup.model_is_unknown else 1
    step_s, rates_spread = _step_time(job, config, Timing(*proxy, software, measured.step_time_s))
    step_spread = math.hypot(rates_spread, weakness * FORMULA_SPREAD * math.log2(scale), measured.noise or 0)
    result = blank.but(
        tokens_per_s_per_gpu=job.tokens_per_s_per_gpu(step_s),
        step_time_s=step_s,
        time_s={part: seconds * step_s / real.step_time_s for part, seconds in real.time_s.items()},
        noise=measured.noise,
        ended_early=measured.ended_early,
        startup_s=measured.startup_s,
        reused_processes=measured.reused_processes,
    )
    memory_spread = 0.0
    if measured.peak_memory_gib and measured.peak_allocated_gib:
        parts = _memory_parts(job, config, software), _memory_parts(*proxy, software)
        allocated, spread_gib = _allocated_gib(*parts, measured.peak_allocated_gib)
        # The memory outside the allocator is mostly of a fixed size, but the job has more NCCL buffers.
        outside, outside_small = (p.peak_memory_gib - p.peak_allocated_gib for p in (real, small))
        excess = measured.peak_memory_gib - measured.peak_allocated_gib - outside_small
        peak = allocated + max(outside + excess, 0)
        memory_spread = math.hypot(spread_gib, (outside - outside_small) / 2) / peak
        result = result.but(peak_memory_gib=peak, peak_allocated_gib=allocated)
    if measured.host_memory_gib:
        excess = (measured.host_memory_gib - small.host_memory_gib) / proxy.job.gpus_per_node
        host_gib = real.host_memory_gib + excess * job.gpus_per_node
        result = result.but(host_memory_gib=max(host_gib, real.host_memory_gib / 2))
    return result.but(
        projection=Projection(
            measured_on=proxy.job.gpus,
            speed_band=BAND * step_spread,
            memory_band=BAND * weakness * memory_spread,
            not_exercised=tuple(_not_exercised(job, config, proxy)),
        )
    )


def _step_time(job: Job, config: Config, proxy: Timing) -> tuple[float, float]:
    """Returns the job's step time under the rates that the proxy showed, and its relative spread."""
    rates = RateFit([proxy], spread_scales=(1,))  # one run cannot show that a cluster is like its GPU type
    real = ConfigTable.of(job, proxy.software, [config])
    small = ConfigTable.of(proxy.job, proxy.software, [proxy.config])
    # The job inherits in full whatever error no rate explains. So only its differences stay uncertain.
    seconds = step_time_s(real, rates.factors)[0] / math.exp(rates.errors[0])
    difference = (sensitivity(real, rates.factors) - sensitivity(small, rates.factors))[0]
    return float(seconds), math.sqrt(difference @ rates.covariance @ difference)


def _memory_parts(job: Job, config: Config, software: Software) -> Floats:
    """Splits the predicted allocated GiB into the model's state and the transient memory of a step."""
    allocated = predict_config(job, config, software).peak_allocated_gib
    state = min(update_costs(ConfigTable.of(job, software, [config])).state_bytes.max() / GIB, allocated)
    return np.array([state, allocated - state])


def _allocated_gib(real: Floats, small: Floats, measured_gib: float) -> tuple[float, float]:
    """Returns the job's allocated GiB and their spread, given both jobs' parts and the proxy's peak."""
    # The third term is an error of the same size in both jobs.
    real_terms, small_terms = (np.append(parts, small.sum()) * MEMORY_SPREADS for parts in (real, small))
    inherited = real_terms @ small_terms / (small_terms @ small_terms)
    gib = max(real.sum() + inherited * (measured_gib - small.sum()), real[0])
    return float(gib), float(np.linalg.norm(real_terms - inherited * small_terms))


def _not_exercised(job: Job, config: Config, proxy: Proxy) -> Iterator[str]:
    if job.nodes > proxy.job.nodes:
        yield "the network between nodes" if proxy.job.nodes == 1 else f"the network over {job.nodes:,} nodes"

    def counts(job: Job, config: Config) -> dict[str, int]:
        groups = {counted: getattr(config, name) or 1 for name, counted in _GROUPS.items()}
        replicas = config.data_parallel_size(job)
        return {"data-parallel replicas": replicas, **groups, "layers": job.model.num_layers}

    in_proxy = counts(*proxy)
    for counted, count in counts(job, config).items():
        if count > in_proxy[counted]:
            yield f"{count:,} {counted} (it had {in_proxy[counted]:,})"
    kept = {*proxy.config.changes(), *_GROUPS}
    yield from (name for name in config.changes() if name not in kept)
