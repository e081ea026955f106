"""BioNeMo: flags for `train_esm2`, as of v2.7.1, the last release with a Megatron ESM-2."""

from autotune.job.job import Job
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob
from autotune.models.details import UNRECORDED, Details
from autotune.models.model import Model
from autotune.records.best import Best
from autotune.trainers.adapter import Adapter
from autotune.trainers.draft import Draft, Words, shell_array, shell_exports
from autotune.trainers.megatron_lm.read_command import read_command
from autotune.trainers.spelling import Option, Switch

_SHAPE = ("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size")
_NO_EFFECT = ("name", "max_position_embeddings", "details")

_FLAGS: dict[str, Option | Switch] = {
    "tensor_model_parallel_size": Option("--tensor-model-parallel-size"),
    "pipeline_model_parallel_size": Option("--pipeline-model-parallel-size"),
    "micro_batch_size": Option("--micro-batch-size"),
    "grad_reduce_in_fp32": Switch(on="--grad-reduce-in-fp32"),
    "overlap_grad_reduce": Switch(off="--no-overlap-grad-reduce"),
    "overlap_param_gather": Switch(off="--no-overlap-param-gather"),
    "average_in_collective": Switch(off="--no-average-in-collective"),
}


class Bionemo(Adapter):
    name, title, filename = "bionemo", "BioNeMo", "bionemo.sh"

    def spellings(self, knob: Knob) -> list[str]:
        return list(_FLAGS[knob.name].flags) if knob.name in _FLAGS else []

    def read(self, text: str, job: Job) -> Config:
        arguments = read_command(text).arguments
        return Config(**{name: flag.read(KNOBS[name], arguments) for name, flag in _FLAGS.items()})

    def refusal(self, job: Job) -> str | None:
        model = job.model
        if model.family != "esm2":
            return f"train_esm2 trains only ESM-2, and {model.name} is a {model.family} model."
        if job.optimizer == "muon":
            return "train_esm2 has no Muon."
        if job.precision != "bf16":
            return "this export is for bf16."
        spelled = {name: getattr(model, name) for name in (*_SHAPE, *_NO_EFFECT)}
        standard = Model.parse(spelled | {"family": "esm2", "vocab_size": 33})
        unusual = [f"{name}={value}" for name, value in model if value != getattr(standard, name)]
        if model.details.init_method_std != Details().init_method_std:
            unusual.append(f"initializer_range={model.details.init_method_std}")
        if model.details.recorded and not model.details.token_dropout:
            unusual.append("token_dropout=false")
        if unusual := [*unusual, *filter(None, [model.unexpressed])]:
            return f"train_esm2 has no flag for {model.name}'s {', '.join(unusual)}."
        return None

    def render(self, best: Best) -> Draft:
        job = best.job
        run: list[Words] = [
            ("--num-nodes", str(job.nodes)),
            ("--num-gpus", str(job.gpus_per_node)),
            ("--precision", "bf16-mixed"),
            *((f"--{name.replace('_', '-')}", str(getattr(job.model, name))) for name in _SHAPE),
            ("--min-seq-length", str(job.seq_length)),
            ("--max-seq-length", str(job.seq_length)),
        ]
        tuned = [words for name, flag in _FLAGS.items() if (words := flag.words(getattr(best.config, name)))]
        # It has no flag for the global batch, which it derives from this one.
        accumulation: list[Words] = [("--accumulate-grad-batches", str(best.config.micro_batches(job)))]
        groups = {
            "Job": run,
            "Tuned": tuned,
            f"Keeps the global batch at {job.global_batch_size}": accumulation,
        }
        usage = [
            "For BioNeMo Framework v2.7.1, the last release with train_esm2. "
            "Source this file in Bash, then add "
            "your own data and schedule:",
            '  train_esm2 "${TRAIN_ESM2_ARGS[@]}" ...',
        ]
        body = "\n".join([*shell_exports(best), shell_array("TRAIN_ESM2_ARGS", groups)])
        return Draft(body, usage, [] if job.model.details.recorded else [UNRECORDED])
