"""BioNeMo: flags for `train_esm2`, as of v2.7.1, the last release with a Megatron ESM-2."""

from autotune.job.job import Job
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob
from autotune.models.details import UNRECORDED, Details
from autotune.models.model import Model
from autotune.records.best import Best
from autotune.trainers.adapter import Adapter, other_blocks
from autotune.trainers.arguments import Arguments, Words
from autotune.trainers.draft import Draft, shell_array, shell_exports
from autotune.trainers.shell import Assignment, statements
from autotune.trainers.values.flags import spell_all
from autotune.trainers.values.settings import Spelling

_SHAPE = ("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size")
_NO_EFFECT = ("name", "max_position_embeddings", "details")

_FLAGS = {
    "tensor_model_parallel_size": Spelling("--tensor-model-parallel-size"),
    "pipeline_model_parallel_size": Spelling("--pipeline-model-parallel-size"),
    "micro_batch_size": Spelling("--micro-batch-size"),
    "grad_reduce_in_fp32": Spelling("--grad-reduce-in-fp32"),
    "overlap_grad_reduce": Spelling(off="--no-overlap-grad-reduce"),
    "overlap_param_gather": Spelling(off="--no-overlap-param-gather"),
    "average_in_collective": Spelling(off="--no-average-in-collective"),
}


class Bionemo(Adapter):
    name, title, filename = "bionemo", "BioNeMo", "bionemo.sh"

    def spellings(self, knob: Knob) -> list[str]:
        return _FLAGS[knob.name].own if knob.name in _FLAGS else []

    def read(self, text: str, job: Job) -> Config:
        arrays = (each.words for each in statements(text) if isinstance(each, Assignment))
        given = Arguments(word.text for words in arrays for word in words).by_name
        values: dict[str, object] = {}
        for name, (flag, off, *_) in _FLAGS.items():
            if KNOBS[name].kind == "flag":
                values[name] = off not in given if off else flag in given
            elif flag in given:
                values[name] = " ".join(given[flag])
        return Config.parse(values)

    def refusal(self, job: Job) -> str | None:
        model = job.model
        if model.family != "esm2":
            return f"train_esm2 trains only ESM-2, and {model.name} is a {model.family} model."
        if job.optimizer == "muon":
            return "train_esm2 has no Muon."
        if job.lora or job.packed:
            return "train_esm2 has no LoRA or packed rows."
        if job.precision != "bf16":
            return "this export is for bf16."
        if blocks := other_blocks(model, ("Attention", "Mlp")):
            return f"train_esm2 has no {blocks}."
        own = model.model_dump()
        spelled = {name: own[name] for name in (*_SHAPE, *_NO_EFFECT)}
        standard = Model.parse(spelled | {"family": "esm2", "vocab_size": 33}).model_dump()
        unusual = [f"{name}={value}" for name, value in own.items() if value != standard.get(name)]
        if model.details.init_method_std != Details().init_method_std:
            unusual.append(f"initializer_range={model.details.init_method_std}")
        if model.details.recorded and not model.details.token_dropout:
            unusual.append("token_dropout=false")
        if unusual := [*unusual, *filter(None, [model.unexpressed])]:
            return f"train_esm2 has no flag for {model.name}'s {', '.join(unusual)}."
        return None

    def render(self, best: Best) -> Draft:
        job, shape = best.job, best.job.model.to_megatron()
        run: list[Words] = [
            ("--num-nodes", str(job.nodes)),
            ("--num-gpus", str(job.gpus_per_node)),
            ("--precision", "bf16-mixed"),
            *spell_all({name: shape[name] for name in _SHAPE}),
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
