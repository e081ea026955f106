"""The user's own run, as a job and a baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autotune.errors import InputError
from autotune.job.documents import Documents
from autotune.job.gpus import Gpu, load_gpu
from autotune.job.lora import Lora
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob
from autotune.models.model import Model
from autotune.space.rules import ExtraRules
from autotune.trainers.arguments import Arguments, Words, joined
from autotune.trainers.values import Values, hybrid, others
from autotune.trainers.values.flags import key_of, parse, spell, spell_all
from autotune.trainers.values.job import has_unbatched_muon, optimizer_of, precision_of, precision_values
from autotune.trainers.values.knobs import knob_flags, read_knobs
from autotune.trainers.values.listed import carried_values
from autotune.trainers.values.model import model_values, read_model
from autotune.trainers.values.source import Source


@dataclass(frozen=True, kw_only=True)
class UserRun:
    trainer: str | None
    model: Model
    gpus: int | None  # to tune for
    own_gpus: int | None  # that the run itself has
    gpus_per_node: int | None
    gpu: Gpu | None  # known only from autotune's own files, or from the size that a log's error gives
    software: Software | None = None  # what a prediction should assume, if not the usual
    seq_length: int
    global_batch_size: int
    optimizer: str
    precision: str
    lora: Lora | None = None
    packed: bool = False
    documents: Documents | None = None
    data_file: Path | None = None  # It gives the documents' lengths, unless a flag does.
    config: Config  # the baseline
    own_config: Config  # as the run itself has it, and so as its checkpoints were saved
    arguments: tuple[str, ...]  # without secrets
    was_typed: bool  # false if the arguments were rebuilt from a log or a config
    warnings: tuple[str, ...]
    rules: ExtraRules = field(compare=False)  # what the run's other settings forbid


def interpret(source: Source, trainer: str, name: str, gpus: int | None) -> UserRun:
    """Reads the run as Megatron would. `name` is for a model that is no preset."""
    values = source.values
    if values.get("bf16") and values.get("fp16"):
        raise InputError("Megatron refuses --bf16 together with --fp16. Keep one.")
    model, warnings = (source.model, []) if source.model else read_model(source, name)
    config = own_config = read_knobs(values, model)
    if "seq_length" not in values or "micro_batch_size" not in values:
        raise InputError(f"{'--micro-batch-size' if 'seq_length' in values else '--seq-length'} is missing.")
    if optimizer_of(values) == "muon" and not config.use_distributed_optimizer:
        config = config.but(use_distributed_optimizer=True)
        warnings.append(
            "The baseline runs with --use-distributed-optimizer, which batched Muon needs. Your run has it "
            "off."
        )
    batch = _global_batch(values, config, source.gpus or gpus)
    words = _rebuilt_arguments(source, model, config, batch) if source.typed is None else source.typed
    given = parse(words)
    warnings += others.caveats(values, values if source.typed is None else given)
    rules = others.rules(given)
    return UserRun(
        trainer=trainer,
        model=model,
        gpus=gpus or source.gpus,
        own_gpus=source.gpus,
        gpus_per_node=_node_size(source, gpus),
        gpu=_shipped_gpu(source.facts.get("gpu_type")),
        seq_length=values["seq_length"],
        global_batch_size=batch,
        optimizer=optimizer_of(values),
        precision=precision_of(values),
        lora=source.lora and source.lora.on(model),
        packed=_is_packed(source),
        config=config,
        own_config=own_config,
        arguments=Arguments(words).redacted(),
        was_typed=source.typed is not None,
        warnings=(*warnings, *_job_warnings(source, gpus), *source.notes),
        rules={knob: [*rules.get(knob, ()), *source.rules.get(knob, ())] for knob in KNOBS},
    )


def _is_packed(source: Source) -> bool:
    by_flag = any(source.values.get(key_of(flag)) for flag in others.PACKING)
    return bool(source.packed or by_flag or source.facts.get("packed"))


def explicit_default(user_arguments: Sequence[str], knob: Knob) -> str | None:
    """Returns the flag with which the user spells out the knob's default, if they do."""
    words = spell(knob.name, knob.default)
    return " ".join(words) if words and words[0] in user_arguments else None


def uses_unbatched_muon(user_arguments: Sequence[str]) -> bool:
    return has_unbatched_muon(parse(user_arguments))


def _rebuilt_arguments(source: Source, model: Model, config: Config, batch: int) -> Words:
    """Returns the arguments that would have been typed for a run whose every setting is listed."""
    listed = source.values
    optimizer, precision = optimizer_of(listed), precision_of(listed)
    job = {"seq_length": listed["seq_length"], "global_batch_size": batch, "optimizer": optimizer}
    shape = model_values(model, listed["seq_length"]) | hybrid.pattern_values(model, config, listed)
    flags = [
        *spell_all(shape | job | precision_values(precision)),
        *(flag for own in knob_flags(config, model, optimizer, precision).values() for flag in own),
        # If an unknown one is no flag, the user's parser says so. If it were left out, nothing would.
        *spell_all(carried_values(listed) | source.unknown),
    ]
    last_of_each = {flag[0]: flag for flag in flags}
    return joined(last_of_each.values())


def _job_warnings(source: Source, gpus: int | None) -> Iterator[str]:
    if has_unbatched_muon(source.values):
        yield (
            "Your Muon flags stay, because batched Muon would change the update. Predictions and the "
            "built-in trainer use --muon-tp-mode layer_sharded, so your optimizer step may be faster or "
            "slower than theirs."
        )
    if batches := others.scheduled_batches(source.values):
        yield (
            f"Your global batch follows a schedule. autotune tunes for its last batch of {batches[-1]}, and "
            "tries only configs that can run every batch in it."
        )
    if (tuned_for := source.facts.get("gpu_type")) and not _shipped_gpu(tuned_for):
        yield (
            f"This file was tuned for {tuned_for!r}, a GPU type of your own. Pass its file with --gpu-type."
        )
    if gpus and source.gpus and gpus != source.gpus:
        yield f"The run had {source.gpus} GPUs. It is tuned for {gpus}, with the same global batch."


def _node_size(source: Source, gpus: int | None) -> int | None:
    """A run on one node may have used only part of it, which says nothing about a larger job's nodes."""
    if gpus in (None, source.gpus) or not source.gpus_per_node:
        return source.gpus_per_node
    whole_nodes = source.gpus != source.gpus_per_node and (gpus or 0) % source.gpus_per_node == 0
    return source.gpus_per_node if whole_nodes else None


def _global_batch(values: Values, config: Config, gpus: int | None) -> int:
    if size := others.global_batch(values):
        return size
    if gpus is None:
        raise InputError("Without --global-batch-size, the batch depends on the number of GPUs. Pass --gpus.")
    shards = config.tensor_model_parallel_size * config.pipeline_model_parallel_size
    return config.micro_batch_size * max(1, gpus // (shards * config.context_parallel_size))


def _shipped_gpu(name: object) -> Gpu | None:
    """Returns the GPU type if autotune ships it. A user's own type cannot be found by its name."""
    try:
        return load_gpu(name) if isinstance(name, str) and name.replace("-", "").isalnum() else None
    except InputError:
        return None
