"""ms-swift: flags for `megatron sft`, which takes the model from a Hugging Face folder."""

import json
import shlex
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.lora import Lora
from autotune.knobs.config import Config
from autotune.knobs.knob import Knob, Rule
from autotune.records.best import Best
from autotune.records.protocol import TrialRequest
from autotune.space.rules import ExtraRules
from autotune.trainers.adapter import Adapter
from autotune.trainers.arguments import Words, flag_name, joined
from autotune.trainers.captured import Captured
from autotune.trainers.draft import Draft, shell_array, shell_exports
from autotune.trainers.ms_swift import flags
from autotune.trainers.ms_swift.read import NAME, read_command, read_run
from autotune.trainers.script_trial import script_settings
from autotune.trainers.shell import Assignment, statements
from autotune.trainers.values.flags import parse
from autotune.trainers.values.job import precision_of, precision_values
from autotune.trainers.values.knobs import read_knobs
from autotune.trainers.values.source import Source

_ARRAY = "SWIFT_ARGS"
_BF16_GRADIENTS = "ms-swift has no setting for bf16 gradients without use_precision_aware_optimizer."
_OTHER_ADAPTERS = (
    "LoRA was priced as Megatron-Bridge builds it. ms-swift's adapters need more memory, above all with its "
    "default --lora_dropout of 0.05. To measure that, tune with `autotune -- megatron sft ...`."
)
# Trials load, report and convert nothing. `check_model` would ask ModelScope for the model's newest release.
_IN_TRIALS = {
    **dict.fromkeys(("mcore_model", "mcore_adapter", "num_train_epochs", "save_total_limit", "eval_steps")),
    **dict.fromkeys(("check_model", "add_version", "save_safetensors", "merge_lora"), False),
    **dict.fromkeys(("finetune", "perform_initialization"), True),
    **{"adapters": [], "report_to": [], "save_strategy": "steps", "create_checkpoint_symlink": False},
}


class MsSwift(Adapter):
    name, title, filename = NAME, "ms-swift", "ms-swift.sh"
    default_env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    can_reuse_processes = False  # It patches Megatron as it is imported, and keeps its process groups.
    resave_options = {
        "torch_dist": "--dist_ckpt_optim_fully_reshardable true --save_steps 1 --output_dir NEW_FOLDER"
    }
    read_listing = staticmethod(read_command)

    def refusal(self, job: Job) -> str | None:
        if job.model.masked_lm:
            return "its `megatron sft` trains only causal language models."
        return "its Muon does not batch matrices, as autotune's does." if job.optimizer == "muon" else None

    def spellings(self, knob: Knob) -> list[str]:
        return [f"--{flags.argument_of(knob.name)}"] if knob.name in flags.DEFAULTS else []

    def rules(self) -> ExtraRules:
        rule = Rule(
            _BF16_GRADIENTS, lambda t: ~t["grad_reduce_in_fp32"] & ~t["use_precision_aware_optimizer"]
        )
        return {"use_precision_aware_optimizer": [rule]}

    def read(self, text: str, job: Job) -> Config:
        arrays = (each for each in statements(text) if isinstance(each, Assignment) and each.name == _ARRAY)
        fields = flags.parse_fields([word.text for array in arrays for word in array.words])
        return read_knobs(flags.knob_values(fields) | precision_values(job.precision_name), job.model)

    def read_captured(self, captured: Captured, vocab_size: int | None) -> Source:
        return read_run(captured.values)

    def trial_settings(self, request: TrialRequest, data_cache: Path | None) -> dict[str, Any]:
        removed, added = _changes(request.job, request.config, request.user_arguments)
        settings = script_settings(request, data_cache)
        return settings | {
            "module": "ms_swift.trial",
            "remove": sorted({flag_name(flag) for flag in (*removed, *added)}),
            "add": list(joined(added)),
            "values": settings["values"] | _IN_TRIALS,
            "shape": request.shape,
        }

    def render(self, best: Best) -> Draft:
        if not (best.config.grad_reduce_in_fp32 or best.config.use_precision_aware_optimizer):
            raise InputError(f"{_BF16_GRADIENTS} Tune with --target {NAME} to search only what it can run.")
        job, own = best.job, _own_job(best.job, best.user_arguments)
        fields = _job_fields(job)
        if own:  # The user's own flags may say more than the job does, such as a pattern of LoRA's targets.
            fields = {name: value for name, value in fields.items() if value != own[name]}
        groups = {"Job": fields, "Tuned": flags.knob_fields(best.config, job.model)}
        lines = [
            *shell_exports(best),
            shell_array(_ARRAY, {title: flags.spell_fields(each) for title, each in groups.items()}),
        ]
        usage = [
            "Source this file in Bash, and use these flags in place of your own for parallelism, recompute "
            "and the optimizer's memory.",
            f"  export NNODES={job.nodes} NPROC_PER_NODE={job.gpus_per_node}",
            f'  megatron sft --model MODEL --dataset DATA "${{{_ARRAY}[@]}}" ...',
        ]
        warnings = [_OTHER_ADAPTERS] if job.lora and not (own and best.script) else []
        return Draft("\n".join(lines), usage, warnings, _diff(best) if own else "")


def _job_fields(job: Job) -> flags.Fields:
    return flags.job_fields(job.global_batch_size, job.seq_length, job.precision_name, job.lora, job.packed)


def _own_job(job: Job, user_arguments: Words) -> flags.Fields | None:
    """Returns the job's arguments as the user had them, if the study began from an ms-swift run."""
    stored = json.loads(job.model.details.recipe or "{}").get(NAME)
    if not (stored and user_arguments):
        return None
    given, lora = parse(user_arguments), stored["lora"] and Lora.parse(stored["lora"])
    batch, seq_length = given["global_batch_size"], given["seq_length"]
    return flags.job_fields(batch, seq_length, precision_of(given), lora, stored["packed"])


def _changes(job: Job, config: Config, user_arguments: Words) -> tuple[list[Words], list[Words]]:
    """Returns the flags to take out of the user's command, and those to put in."""
    old = flags.knob_fields(read_knobs(parse(user_arguments), job.model), job.model)
    old |= _own_job(job, user_arguments) or _job_fields(job)
    new = flags.knob_fields(config, job.model) | _job_fields(job)
    changed = [name for name in new if new[name] != old[name]]
    removed = {name: old[name] for name in changed if not flags.is_default(name, old[name])}
    return flags.spell_fields(removed), flags.spell_fields({name: new[name] for name in changed})


def _diff(best: Best) -> str:
    old = read_knobs(parse(best.user_arguments), best.job.model)
    config = best.config.but(**{name: getattr(old, name) for name in best.ignored_knobs})
    removed, added = _changes(best.job, config, best.user_arguments)
    lines = [f"{sign} {shlex.join(flag)}" for sign, each in (("-", removed), ("+", added)) for flag in each]
    return "\n".join(lines) or "No flag changes."
