"""Megatron-LM: flags and their environment. Its `--yaml-cfg` replaces every flag, so it is no use here."""

import json
from pathlib import Path

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.software import MUON_NEEDS
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob
from autotune.models.details import UNRECORDED
from autotune.records.best import Best
from autotune.trainers.adapter import Adapter
from autotune.trainers.arguments import Arguments
from autotune.trainers.draft import Draft, Words, shell_array, shell_exports
from autotune.trainers.megatron_lm.detail_flags import NEEDS_RECENT, release_guard
from autotune.trainers.megatron_lm.knob_flags import (
    MUON_FLAGS,
    flag_of,
    knob_flags,
    precision_flags,
    read_knobs,
)
from autotune.trainers.megatron_lm.model_flags import UNSPELLED, model_flags, unspelled_part
from autotune.trainers.megatron_lm.read_command import FACTS, launch_esm2, read_command
from autotune.trainers.megatron_lm.rewrite import rewrite
from autotune.trainers.megatron_lm.shell import looks_unexpanded
from autotune.trials import ESM2_FOLDER

_ESM2_FILES = (ESM2_FOLDER / "pretrain_esm2.py", ESM2_FOLDER / "esm2_data.py")
_ESM2_USAGE = (
    "Run this file with your data and schedule. It launches pretrain_esm2.py, which must be beside it.",
    "  bash megatron-lm.sh --data-path proteins.fasta --train-iters 100000 --lr 1e-4 \\",
    "    --lr-warmup-iters 2000 --eval-interval 1000 --save ckpt --load ckpt --save-interval 1000",
    "Sourcing it only sets the two arrays, for a launcher of your own.",
)


class MegatronLm(Adapter):
    name, title, filename = "megatron-lm", "Megatron-LM", "megatron-lm.sh"

    def refusal(self, job: Job) -> str | None:
        part = unspelled_part(job.model)
        return part and f"it has no flag for {job.model.name}'s {part}."

    def spellings(self, knob: Knob) -> list[str]:
        flag = flag_of(knob)
        return [name for name in flag.flags if name not in flag.rivals]

    def read(self, text: str, job: Job) -> Config:
        return read_knobs(read_command(text).arguments, job.model)

    def render(self, best: Best) -> Draft:
        job, config = best.job, best.config
        if best.script and best.script.trainer != self.name and best.script.unmodelled:
            raise InputError(f"{self.title} flags cannot express {'; '.join(best.script.unmodelled)}.")
        lacks_flag = config.optimizer_cpu_offload and not config.use_precision_aware_optimizer
        if lacks_flag:
            best = best.but(config=config.but(use_precision_aware_optimizer=True))
        if best.user_arguments:
            groups, warnings, diff = rewrite(best)
        else:
            groups, warnings, diff = _groups(best), [], ""
        if not best.script:  # the shell has expanded a captured command
            warnings += _unexpanded_warnings(Arguments(best.user_arguments))
        warnings += _model_warnings(best)
        if lacks_flag:
            warnings.append(
                "Megatron-LM offloads the optimizer only with "
                "--use-precision-aware-optimizer, so that is added."
            )
        if job.optimizer == "muon":
            warnings.append(MUON_NEEDS)
        if best.stack.device == "cuda" and not best.kernels.fused and best.kernels.attention != "unfused":
            warnings.append(
                "Run it with Transformer Engine. Under --transformer-impl local, Megatron-LM keeps the whole "
                "attention matrix, which the trials did not."
            )
        facts = {name: getattr(job.model, name) for name in UNSPELLED} | {"gpu_type": job.gpu_type}
        if job.model.family == "esm2":
            facts["token_dropout"] = job.model.details.token_dropout
        lines = [
            *shell_exports(best),
            f"TORCHRUN_ARGS=(--nnodes {job.nodes} --nproc-per-node {job.gpus_per_node})",
            shell_array("MEGATRON_ARGS", groups),
            "# What no flag says, for `autotune --from`:",
            FACTS + json.dumps(facts),
        ]
        if job.model.family == "esm2" and not best.user_arguments:
            drops = job.model.details.token_dropout
            usage = [
                *_ESM2_USAGE,
                *(["Pass --token-dropout there too, as the last lines do."] if drops else []),
            ]
            return Draft("\n".join([*lines, "", launch_esm2(drops)]), usage, warnings, companions=_ESM2_FILES)
        script = "pretrain_bert.py" if job.model.masked_lm else "pretrain_gpt.py"
        script = Path(best.script.path).name if best.script else script
        rest = "" if best.user_arguments else " and add your own data, tokenizer and schedule"
        usage = [
            f"Source this file in Bash{rest}. Most of Megatron's switches "
            "cannot be turned off by a later flag, "
            "so use these in place of your old ones, not after them.",
            f'  torchrun "${{TORCHRUN_ARGS[@]}}" {script} "${{MEGATRON_ARGS[@]}}"' + (" ..." if rest else ""),
        ]
        if script == "pretrain_bert.py":
            usage.append("From Megatron-LM 0.18 on, that script is examples/bert/pretrain_bert.py.")
        return Draft("\n".join(lines) + "\n", usage, warnings, diff)


def _model_warnings(best: Best) -> list[str]:
    # Flags that the user typed hold their whole model. Those rebuilt from a log never have the run's length.
    given = Arguments(best.user_arguments)
    was_typed = "--train-iters" in given or "--train-samples" in given
    if best.script:
        was_typed = best.script.trainer == MegatronLm.name
    if not (best.job.model.details.recorded or was_typed):
        return [UNRECORDED]
    return [NEEDS_RECENT] if release_guard(best.job.model) and not best.user_arguments else []


def _unexpanded_warnings(given: Arguments) -> list[str]:
    flags = [" ".join(flag) for flag in given.flags if any(map(looks_unexpanded, flag))]
    if not flags:
        return []
    return [
        f"These arguments are quoted as plain text, so no shell will expand them: {', '.join(flags)}. "
        "Put in their real values before you run this, or apply the diff to your own script."
    ]


def _groups(best: Best) -> dict[str, list[Words]]:
    job, config = best.job, best.config
    run: list[Words] = [
        ("--seq-length", str(job.seq_length)),
        ("--global-batch-size", str(job.global_batch_size)),
        *precision_flags(job.precision_name),
    ]
    if job.optimizer == "muon":
        run += [("--optimizer", "muon"), *MUON_FLAGS]
    # Megatron-LM turns these two on unasked, and then fails without Apex and Transformer Engine.
    if not best.software.gradient_accumulation_fusion:
        config = config.but(gradient_accumulation_fusion=False)
    if not best.software.transformer_engine:
        config = config.but(apply_rope_fusion=False)
    flags = knob_flags(config, job.model, job.optimizer, job.precision_name)
    run += [flag for name, words in flags.items() if KNOBS[name].held for flag in Arguments(words).flags]
    tuned = [flag for name, words in flags.items() if not KNOBS[name].held for flag in Arguments(words).flags]
    return {"Model": model_flags(job.model, job.seq_length), "Job": run, "Tuned": tuned}
