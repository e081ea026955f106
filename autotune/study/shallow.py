"""Cuts a job down to the layers and the pipeline stages that a start check needs."""

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.knobs.split import SPLIT_KNOBS, layers_of_chunks
from autotune.space.rules import violations

LEAST_LAYERS = 2  # so that one layer feeds another


def shallow(job: Job, software: Software, config: Config) -> tuple[Job, Config]:
    """Returns the job with few layers in each model chunk. Each chunk keeps every kind of layer that it has.

    Uneven chunks keep their depth, since their split is what has to be checked.
    """
    chunks, kinds = _chunk_layers(job, config), job.model.kind_of_layer
    if len(set(map(len, chunks))) > 1 or config.changes().keys() & set(SPLIT_KNOBS[2:]):
        return job, config
    # The order in which a hybrid's kinds first appear matters to CUDA graphs. In any other model, the last
    # layer matters, since multi-token prediction copies it.
    order = -1 if job.model.hybrid else 1
    needed = [list({kinds[layer]: layer for layer in chunk[::order]}.values()) for chunk in chunks]
    group = config.recompute_num_layers if config.recompute_method == "uniform" else None
    each = max(LEAST_LAYERS, group or 1, *map(len, needed))
    each += -each % (group or 1)
    if each >= len(chunks[0]):
        return job, config
    kept = [list(dict.fromkeys([*own, *chunk]))[:each] for own, chunk in zip(needed, chunks, strict=True)]
    small = job.but(model=job.model.with_layers(sorted(layer for own in kept for layer in own)))
    fewer = config.but(
        recompute_num_layers=config.recompute_num_layers and min(config.recompute_num_layers, each),
        cpu_offloading_num_layers=min(config.cpu_offloading_num_layers, each - 1),
    )
    # Cutting must neither turn a knob off, nor make or hide a fault.
    same = fewer.changes().keys() == config.changes().keys()
    same = same and violations(small, software, fewer) == violations(job, software, config)
    return (small, fewer) if same else (job, config)


def stages_to_start(job: Job, config: Config) -> list[int]:
    """Returns the first stage, the last, and any other with a kind of layer that those lack."""
    depth, chunks = config.pipeline_model_parallel_size, _chunk_layers(job, config)
    stages, seen = [], set[int]()
    for stage in dict.fromkeys([0, depth - 1, *range(depth)]):
        kinds = {job.model.kind_of_layer[layer] for chunk in chunks[stage::depth] for layer in chunk}
        if stage in (0, depth - 1) or not kinds <= seen:
            stages.append(stage)
            seen |= kinds
    return stages


def _chunk_layers(job: Job, config: Config) -> list[range]:
    return layers_of_chunks(job.model, *(getattr(config, name) for name in SPLIT_KNOBS))
