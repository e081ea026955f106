"""A config's proxy is a job on fewer GPUs, where each rank does nearly the same work as in the real job."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config, knob_names
from autotune.knobs.knob import divisors
from autotune.models.blocks.layer_block import narrow
from autotune.models.costs import Sharding
from autotune.models.model import Model
from autotune.predictor.predict import predict_config
from autotune.records.study import Setup
from autotune.space.rules import release_held, violations

# With fewer replicas each rank holds more optimizer state, so a proxy may need fewer layers. It may always
# fill the first fraction of the card, and never more than the second.
SURE_SHARE, MOST_SHARE = 0.6, 0.8
LEAST_VOCAB = 1024


class Proxy(NamedTuple):
    job: Job
    config: Config


class _Sizes(NamedTuple):
    tp: int
    cp: int
    pp: int
    ep: int
    expert_tp: int

    @classmethod
    def of(cls, config: Config) -> "_Sizes":
        tp = config.tensor_model_parallel_size
        return cls(
            tp,
            config.context_parallel_size,
            config.pipeline_model_parallel_size,
            config.expert_model_parallel_size,
            config.expert_tensor_parallel_size or tp,
        )

    @property
    def sharding(self) -> Sharding:
        return Sharding(self.tp, self.ep, self.expert_tp)

    def within(self, gpus: int) -> "_Sizes":
        """Shrinks the sizes to fit `gpus`. The groups with the most traffic are the last to lose ranks."""
        tp, expert_tp = math.gcd(self.tp, gpus), math.gcd(self.expert_tp, gpus)
        cp, ep = math.gcd(self.cp, gpus // tp), math.gcd(self.ep, gpus // expert_tp)
        room = math.gcd(gpus // (tp * cp), gpus // (ep * expert_tp))
        return _Sizes(tp, cp, max(n for n in divisors(room) if n <= self.pp), ep, expert_tp)


def proxy_of(setup: Setup, config: Config) -> Proxy:
    assert setup.measure_on
    # A script's data has its tokenizer's ids, so its vocabulary must stay whole.
    limits = (setup.measure_on, setup.budget.host_memory_gib, setup.script is None)
    return _deepest(setup.job, setup.software, config, *limits)


@lru_cache(maxsize=256)
def _deepest(
    job: Job, software: Software, config: Config, gpus: int, host_gib: float | None, cut_vocab: bool
) -> Proxy:
    """Returns the proxy with the most layers that is predicted to fit."""
    real, card_gib = predict_config(job, config, software), job.gpu.memory_gib
    limit_gib = min(max(real.peak_memory_gib, SURE_SHARE * card_gib), MOST_SHARE * card_gib)
    host_limit_gib = max(real.host_memory_gib, MOST_SHARE * (host_gib or math.inf))
    sizes = _Sizes.of(config).within(gpus)
    depths = _depths(job.model, config, sizes.pp)
    proxies = (_proxy(job, software, config, gpus, *depth, cut_vocab) for depth in depths)
    # Too few layers can break a rule that the real job keeps, such as that for offloading several modules.
    shallower = (each for each in proxies if not violations(each.job, software, each.config))
    for proxy in chain([next(proxies)], shallower):
        predicted = predict_config(*proxy, software)
        ranks_share = proxy.job.gpus_per_node / job.gpus_per_node
        if (
            predicted.peak_memory_gib <= limit_gib
            and predicted.host_memory_gib <= ranks_share * host_limit_gib
        ):
            break
    return proxy


def _depths(model: Model, config: Config, stages: int) -> Iterator[tuple[int, int]]:
    """Yields numbers of layers and of chunks per stage, from the real depth down to the least useful one."""
    pp, vpp = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size or 1
    if stages == pp:
        yield model.num_layers, vpp
    chunks = vpp if stages > 1 else 1
    each = max(round(model.num_layers / pp / chunks), 1)
    # Offload leaves the last layers on the GPU.
    least = min(3, model.num_layers) if config.cpu_offloading_num_layers else 1
    if model.mixes_layers:  # The proxy needs room for one layer of each kind.
        least = max(least, min(-(-_shortest_whole_run(model) // (stages * chunks)), model.num_layers))
        each = max(each, least)
    while True:
        yield stages * chunks * each, chunks
        if each > least:
            each = max(min(each - 1, round(0.85 * each)), least)
        elif chunks > 2:
            chunks = min(chunks - 1, round(0.85 * chunks))
        else:
            return


def _shortest_whole_run(model: Model) -> int:
    """Returns the fewest consecutive layers among which there is one of every kind."""
    kinds = model.kind_of_layer
    ends = ([kinds.index(kind, start) for kind in set(kinds[start:])] for start in range(len(kinds)))
    return min(max(own) + 1 - start for start, own in enumerate(ends) if len(own) == len(set(kinds)))


def _proxy(
    job: Job, software: Software, config: Config, gpus: int, layers: int, chunks: int, cut_vocab: bool
) -> Proxy:
    real = _Sizes.of(config)
    sizes = real.within(gpus)
    micro_batches = config.micro_batches(job)
    if chunks > 1 and sizes.pp != real.pp:
        micro_batches = math.ceil(micro_batches / sizes.pp) * sizes.pp
    small = job.but(
        model=_narrowed(_with_layers(job.model, layers), real, sizes, cut_vocab),
        gpus=gpus,
        gpus_per_node=math.gcd(gpus, job.gpus_per_node) if gpus > job.gpus_per_node else gpus,
        seq_length=job.seq_length * sizes.cp // real.cp,
        global_batch_size=micro_batches * config.micro_batch_size * gpus // (sizes.tp * sizes.cp * sizes.pp),
    )
    changes: dict[str, Any] = {
        "tensor_model_parallel_size": sizes.tp,
        "context_parallel_size": sizes.cp,
        "pipeline_model_parallel_size": sizes.pp,
        "virtual_pipeline_model_parallel_size": chunks if chunks > 1 else None,
        "expert_model_parallel_size": sizes.ep,
        "expert_tensor_parallel_size": config.expert_tensor_parallel_size and sizes.expert_tp,
    }
    if (layers, sizes.pp) != (job.model.num_layers, real.pp):
        changes |= _for_depth(config, job.model.num_layers, layers // (sizes.pp * chunks))
    legal, _ = release_held(small, software, config.but(**changes), knob_names("kernels"), resettable="all")
    return Proxy(small, legal)


def _for_depth(config: Config, real_layers: int, chunk_layers: int) -> dict[str, Any]:
    """Returns the knobs for even stages that recompute or offload the same fraction of their layers."""
    chunks = config.pipeline_model_parallel_size * (config.virtual_pipeline_model_parallel_size or 1)

    def scaled(layers: int, most: int) -> int:
        return min(max(round(layers * chunk_layers * chunks / real_layers), 1), most)

    changes = {name: knob.default for name, knob in KNOBS.items() if knob.balanced and knob.group == "layout"}
    if count := config.recompute_num_layers:
        in_block = config.recompute_method == "block"
        changes["recompute_num_layers"] = (
            scaled(count, chunk_layers) if in_block else math.gcd(count, chunk_layers)
        )
    if count := config.cpu_offloading_num_layers:
        changes["cpu_offloading_num_layers"] = scaled(count, chunk_layers - 1)
    return changes


def _with_layers(model: Model, count: int) -> Model:
    """Returns a model of `count` consecutive layers whose mix of blocks is nearest to the whole model's."""
    has_block = np.array([[block in layer for block in model.blocks] for layer in model.layers])

    def mismatch(numbers: list[int]) -> tuple[bool, int, float]:
        """The proxy of a mixture of experts must have experts, however few of the layers do."""
        lacks_experts = not any(model.moe in model.layers[number] for number in numbers)
        lacking = int((~has_block[numbers].any(0)).sum()) if model.mixes_layers else 0
        return lacks_experts, lacking, round(np.abs(has_block[numbers].mean(0) - has_block.mean(0)).sum(), 9)

    starts = range(max(model.num_layers - count, 0) + 1)
    runs = [[(start + step) % model.num_layers for step in range(count)] for start in starts]
    return model.with_layers(min(runs, key=mismatch))


def _narrowed(model: Model, real: _Sizes, sizes: _Sizes, cut_vocab: bool) -> Model:
    """Returns the model with only what the proxy's tensor and expert ranks would hold of each layer."""
    vocab_size = narrow(model.vocab_size, real.tp, sizes.tp)
    return model.with_blocks(
        lambda block: block.narrowed(real.sharding, sizes.sharding),
        vocab_size=vocab_size if cut_vocab and vocab_size >= LEAST_VOCAB else model.vocab_size,
    )


def shape_changes(model: Model, proxy: Model) -> dict[str, Any]:
    """Returns the values, under Megatron-Core's names, that turn a script's model into the proxy's."""
    before, after = model.to_megatron(), proxy.to_megatron()
    changes = {name: value for name, value in after.items() if value != before[name]}
    changes.pop("hybrid_layer_pattern", None)  # It also holds the split, so it is set along with the knobs.
    if "num_attention_heads" in changes:  # Megatron would otherwise derive a new head size from them.
        changes["kv_channels"] = after["kv_channels"]
    return {name: list(value) if isinstance(value, tuple) else value for name, value in changes.items()}
