"""A user's own Megatron-LM run, from its arguments or its log, as a job and a baseline."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.errors import InputError
from autotune.files import MAX_FILE_BYTES, read_lines, read_text
from autotune.job.gpus import load_gpu
from autotune.knobs.config import Config
from autotune.models.model import Model
from autotune.space.rules import ExtraRules
from autotune.trainers.arguments import Arguments, flag_name
from autotune.trainers.bridge.read import MODEL_FIELDS, bridge_command, find_run_config, refuse_unmodelled
from autotune.trainers.draft import Words
from autotune.trainers.megatron_lm import other_flags
from autotune.trainers.megatron_lm.knob_flags import (
    MUON_FLAGS,
    UPDATE_FLAGS,
    has_unbatched_muon,
    knob_flags,
    optimizer_of,
    precision_flags,
    precision_of,
    read_knobs,
)
from autotune.trainers.megatron_lm.listed_values import carried_flags, unknown_flags
from autotune.trainers.megatron_lm.model_flags import read_model, shape_flags
from autotune.trainers.megatron_lm.read_command import Command, read_command
from autotune.trainers.megatron_lm.read_log import excerpt, has_dump, read_dump

# Of a dump's several hundred values, these matter to an export besides the job and the knobs.
_KEPT_FROM_DUMP = (
    *("--load", "--save", "--save-interval", "--ckpt-format", "--dist-ckpt-optim-fully-reshardable"),
    *("--pretrained-checkpoint", "--finetune", "--no-load-optim", "--no-save-optim"),
    *("--ckpt-step", "--auto-detect-ckpt-format"),
    *("--non-persistent-global-ckpt-dir", "--non-persistent-local-ckpt-dir"),
    *("--rampup-batch-size", "--fp8-format", *UPDATE_FLAGS),
)


@dataclass(frozen=True, kw_only=True)
class UserRun:
    model: Model
    gpus: int | None
    gpus_per_node: int | None
    gpu_type: str | None  # known only from one of our own exports
    seq_length: int
    global_batch_size: int
    optimizer: str
    precision: str
    config: Config
    arguments: tuple[str, ...]  # without secrets
    warnings: tuple[str, ...]
    rules: ExtraRules = field(compare=False)  # what the run's other flags forbid
    trainer: str = "megatron-lm"


def read_user_run(path: str | Path, gpus: int | None = None, vocab_size: int | None = None) -> UserRun:
    """Reads the file as Megatron would, and never runs it. `gpus` and `vocab_size` replace the file's."""
    path = Path(path).expanduser()
    is_large = path.is_file() and path.stat().st_size > MAX_FILE_BYTES
    text = excerpt(read_lines(path)) if is_large else read_text(path, allow_nul=True)
    if "\0" in text and not has_dump(text):
        raise InputError(f"{path} is not a text file, or is a damaged log without its argument dump.")

    def sized(command: Command) -> Command:
        return command._replace(vocab_size=vocab_size or command.vocab_size)

    try:
        if has_dump(text):
            command, dumps = read_dump(text)
            return _from_log(sized(command), dumps, path.stem, gpus)
        if document := find_run_config(text):
            refuse_unmodelled(document)
            return replace(from_values(sized(bridge_command(document)), path.stem, gpus), trainer="bridge")
        if is_large or len(text) > MAX_FILE_BYTES // 4:
            raise InputError(
                "It has no argument dump, which only rank 0 prints, and is too long for a command."
            )
        command = sized(read_command(text))
        run = interpret(command, path.stem, gpus)
        said = (*command.notes, *run.warnings, *other_flags.passed_over(command.arguments))
        return replace(run, warnings=said)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _from_log(command: Command, dumps: int, name: str, gpus: int | None) -> UserRun:
    run = from_values(command, name, gpus)
    warnings = list(run.warnings)
    if dumps > 1:
        warnings.append(f"The log has {dumps} argument dumps. The last one was read.")
    warning = (
        "A log shows derived values and not what was typed, so the export will hold only the model, the "
        "batch, the knobs, the optimizer's numbers and the checkpoint flags. Apply its diff to your script."
    )
    if unknown := [flag[0] for flag in unknown_flags(command.arguments)]:
        warning += (
            " The export also passes on these settings, which may change the model, and which autotune "
            f"neither knows nor prices: {', '.join(unknown[:20])}{', ...' if unknown[20:] else ''}."
        )
    return replace(run, warnings=(*warnings, warning))


def from_values(command: Command, name: str, gpus: int | None) -> UserRun:
    """A run whose every setting is listed. Its arguments are those that would have been typed."""
    run, given = interpret(command, name, gpus), command.arguments
    kept = [*_KEPT_FROM_DUMP, *(map(flag_name, MUON_FLAGS) if run.optimizer == "muon" else ())]
    carried = carried_flags(given, run.optimizer)
    flags = [
        *(flag for flag in shape_flags(run.model, run.seq_length) if flag[0] not in map(flag_name, carried)),
        *carried,
        ("--seq-length", str(run.seq_length), "--global-batch-size", str(run.global_batch_size)),
        *precision_flags(run.precision),
        ("--optimizer", run.optimizer),
        *knob_flags(run.config, run.model, run.optimizer, run.precision).values(),
        *((flag, *(given.values(flag) or ())) for flag in kept if flag in given),
    ]
    unknown = unknown_flags(given)
    if MODEL_FIELDS in command.facts:
        run = _with_unexpressed(run, [flag for flag in unknown if flag[0] in command.facts[MODEL_FIELDS]])
    else:
        # Should one of them be no flag, the user's parser says so. If it were left out, nothing would.
        flags += unknown
    arguments = Arguments(word for flag in flags for word in flag)
    return replace(run, arguments=arguments.redacted(), rules=other_flags.rules(arguments))


def _with_unexpressed(run: UserRun, fields: list[Words]) -> UserRun:
    """A recipe's fields are no flags. Its own export leaves them alone, and no other could set them."""
    names = [flag[0][2:].replace("-", "_") for flag in fields]
    details = run.model.details.but(unexpressed=(*run.model.details.unexpressed, *names))
    return replace(run, model=run.model.but(details=details))


def interpret(command: Command, name: str, gpus: int | None) -> UserRun:
    arguments = command.arguments
    other_flags.refuse_unmodelled(arguments, command.script)
    model, warnings = read_model(command, name)
    config = read_knobs(arguments, model)
    seq_length = arguments.count("--seq-length", "--encoder-seq-length")
    if seq_length is None or "--micro-batch-size" not in arguments:
        raise InputError(f"{'--micro-batch-size' if seq_length else '--seq-length'} is missing.")
    optimizer = optimizer_of(arguments)
    if optimizer == "muon" and not config.use_distributed_optimizer:
        config = config.but(use_distributed_optimizer=True)
        warnings.append("The baseline runs with --use-distributed-optimizer, which batched Muon needs.")
    if has_unbatched_muon(arguments):
        warnings.append(
            "Your Muon flags stay, since batched Muon would change the update. Predictions and the built-in "
            "trainer use --muon-tp-mode layer_sharded, so your optimizer step may take another time."
        )
    warnings += other_flags.caveats(arguments)
    if batches := other_flags.scheduled_batches(arguments):
        warnings.append(
            f"It is tuned at the schedule's last batch of {batches[-1]}, among configs that divide every one."
        )
    if (tuned_for := command.facts.get("gpu_type")) and not _shipped_gpu(tuned_for):
        warnings.append(
            f"It was tuned for {tuned_for!r}, a GPU type of your own, whose file --gpu-type takes."
        )
    if gpus and command.gpus and gpus != command.gpus:
        warnings.append(f"The run had {command.gpus} GPUs. It is tuned for {gpus}, at the same global batch.")
    return UserRun(
        model=model,
        gpus=gpus or command.gpus,
        gpus_per_node=_node_size(command, gpus),
        gpu_type=_shipped_gpu(command.facts.get("gpu_type")),
        seq_length=seq_length,
        global_batch_size=_global_batch(arguments, config, command.gpus or gpus),
        optimizer=optimizer,
        precision=precision_of(arguments),
        config=config,
        arguments=arguments.redacted(),
        warnings=tuple(warnings),
        rules=other_flags.rules(arguments),
    )


def _node_size(command: Command, gpus: int | None) -> int | None:
    """A run on one node may have used only part of it, which says nothing about a larger job's nodes."""
    if gpus in (None, command.gpus) or not command.gpus_per_node:
        return command.gpus_per_node
    whole_nodes = command.gpus != command.gpus_per_node and (gpus or 0) % command.gpus_per_node == 0
    return command.gpus_per_node if whole_nodes else None


def _global_batch(arguments: Arguments, config: Config, gpus: int | None) -> int:
    if size := arguments.count("--global-batch-size"):
        return size
    if batches := other_flags.scheduled_batches(arguments):
        return batches[-1]
    if gpus is None:
        raise InputError("Without --global-batch-size, the batch depends on the number of GPUs. Pass --gpus.")
    shards = config.tensor_model_parallel_size * config.pipeline_model_parallel_size
    return config.micro_batch_size * max(1, gpus // (shards * config.context_parallel_size))


def _shipped_gpu(name: object) -> str | None:
    """A GPU type that its user described in a file is not known by its name alone."""
    try:
        return load_gpu(name).name if isinstance(name, str) and name.replace("-", "").isalnum() else None
    except InputError:
        return None
