"""Megatron-LM, which is set through flags. Its `--yaml-cfg` replaces every flag, so it is not used."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.software import MUON_NEEDS, Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob
from autotune.models.details import UNRECORDED
from autotune.records.best import Best
from autotune.records.protocol import TrialRequest
from autotune.trainers.adapter import Adapter
from autotune.trainers.arguments import Arguments, Words, joined
from autotune.trainers.draft import Draft, shell_array, shell_exports
from autotune.trainers.megatron_lm import packing, read_log
from autotune.trainers.megatron_lm.read_captured import read_captured
from autotune.trainers.megatron_lm.read_command import FACTS, launch_esm2, read_command
from autotune.trainers.megatron_lm.rewrite import flag_changes, rewrite
from autotune.trainers.script_trial import script_settings
from autotune.trainers.shell import looks_unexpanded
from autotune.trainers.values import hybrid
from autotune.trainers.values.flags import parse, spell_all
from autotune.trainers.values.job import optimizer_values, precision_values
from autotune.trainers.values.knobs import against_new_defaults, for_release, knob_flags, read_knobs
from autotune.trainers.values.model import UNSPELLED, model_values, release_guard, unspelled_part
from autotune.trainers.values.others import states_run_length
from autotune.trainers.values.settings import spelling_of
from autotune.trials import ESM2_FOLDER

_ESM2_FILES = tuple(ESM2_FOLDER / name for name in ("pretrain_esm2.py", "esm2_data.py", "esm2_batch.py"))
_ESM2_USAGE = (
    "Run this file with your data and schedule. It launches pretrain_esm2.py, which must be beside it.",
    "  bash megatron-lm.sh --data-path proteins.fasta --train-iters 100000 --lr 1e-4 \\",
    "    --lr-warmup-iters 2000 --eval-interval 1000 --save ckpt --load ckpt --save-interval 1000",
    "Sourcing it only sets the two arrays, for a launcher of your own.",
)
NEEDS_RECENT = (
    "This model's rope scaling needs Megatron-LM 0.20.1 or later. Earlier releases can accept its factor and "
    "then ignore it, so the export also passes --original-max-position-embeddings, which they refuse. Do not "
    "remove that flag."
)
# What a user adds to an export: a tokenizer and a schedule. Meta tensors have no gloo and no workers.
_STOCK_RUN = (
    "--tokenizer-type NullTokenizer --train-iters 3 --lr 1e-4 --eval-iters 0 --eval-interval 100 "
    "--num-workers 0 --disable-gloo-process-groups --no-one-logger"
)
_RESHARDABLE = "--dist-ckpt-optim-fully-reshardable --exit-interval 1 --save NEW_FOLDER"


class MegatronLm(Adapter):
    name, title, filename = "megatron-lm", "Megatron-LM", "megatron-lm.sh"
    listing_heading = "-- arguments --"
    resave_options = {
        "torch_dist": _RESHARDABLE,
        "torch": f"--ckpt-format torch_dist --auto-detect-ckpt-format {_RESHARDABLE}",
        "torch weights": "--ckpt-convert-format torch_dist --ckpt-convert-save NEW_FOLDER",
    }
    read_listing = staticmethod(read_log.read_dump)
    read_captured = staticmethod(read_captured)
    # `--from` treats any file that no trainer recognises as this trainer's.
    read_command = staticmethod(read_command)
    excerpt = staticmethod(read_log.excerpt)

    def refusal(self, job: Job) -> str | None:
        part = unspelled_part(job.model)
        return f"it has no flag for {job.model.name}'s {part}." if part else packing.refusal(job)

    def spellings(self, knob: Knob) -> list[str]:
        return spelling_of(knob.name).own

    def read(self, text: str, job: Job) -> Config:
        return read_knobs(read_command(text).values, job.model)

    def trial_settings(self, request: TrialRequest, data_cache: Path | None) -> dict[str, Any]:
        removed, added = flag_changes(
            request.user_arguments, request.job, request.config, request.script, request.software
        )
        flags = {"remove": sorted({*removed, "--local-rank"}), "add": list(joined(added))}
        return {"module": "megatron_lm", **flags, **script_settings(request, data_cache)}

    def stock_settings(self, request: TrialRequest) -> dict[str, Any]:
        """Returns the settings of `trials/script/stock.py`, which runs the flags of the config's export."""
        job, model = request.job, request.job.model
        groups = _groups(job, request.config, request.software)
        words = [word for flags in groups.values() for word in joined(flags)]
        return {
            "stock": {"masked_lm": model.masked_lm, "token_types": model.num_tokentypes},
            "remove": [],
            "add": [*words, *_STOCK_RUN.split()],
            "values": {"vocab_size": model.vocab_size, "cuda_graph_warmup_steps": 1},
            "same_weights": False,
            "seed_weights": False,
        }

    def render(self, best: Best) -> Draft:
        job, config = best.job, best.config
        if best.script and best.script.trainer != self.name and best.script.unmodelled:
            raise InputError(f"{self.title} flags cannot express {'; '.join(best.script.unmodelled)}.")
        added = []
        if config.optimizer_cpu_offload and not config.use_precision_aware_optimizer:
            best = best.but(config=config.but(use_precision_aware_optimizer=True))
            added = ["--use-precision-aware-optimizer is added, since Megatron-LM's offload needs it."]
        groups, warnings, diff = (
            rewrite(best) if best.user_arguments else (_groups(job, best.config, best.software), [], "")
        )
        warnings += [*added, *_warnings(best)]
        if flags := packing.packing_flags(job, best.user_arguments):
            warnings.append(packing.MASKING_NOTE)
            if best.user_arguments:
                groups, diff = groups | {"Packed rows": flags}, f"{diff}\n+ {packing.MASKING}"
        facts = {name: getattr(job.model, name) for name in UNSPELLED} | {"gpu_type": job.gpu_type}
        facts |= {"packed": True} if job.packed else {}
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
            usage = list(_ESM2_USAGE)
            if own := ["--token-dropout"] * drops + ["--packed"] * job.packed:
                usage.append(f"Pass {' and '.join(own)} there too, as the last lines do.")
            body = "\n".join([*lines, "", launch_esm2(drops, job.packed)])
            return Draft(body, usage, warnings, companions=_ESM2_FILES)
        if job.packed and job.model.masked_lm and "--packed" not in best.user_arguments:
            warnings.append("This config is for packed rows, so pass --packed to pretrain_esm2.py.")
        script = "pretrain_bert.py" if job.model.masked_lm else "pretrain_gpt.py"
        script = hybrid.SCRIPT if job.model.hybrid else script
        script = Path(best.script.path).name if best.script else script
        rest = "" if best.user_arguments else " and add your own data, tokenizer and schedule"
        usage = [
            f"Source this file in Bash{rest}. Most of Megatron's switches cannot be turned off by a later "
            "flag, so use these in place of your old ones, not after them.",
            f'  torchrun "${{TORCHRUN_ARGS[@]}}" {script} "${{MEGATRON_ARGS[@]}}"' + (" ..." if rest else ""),
        ]
        if script == "pretrain_bert.py":
            usage.append("From Megatron-LM 0.18 on, that script is examples/bert/pretrain_bert.py.")
        return Draft("\n".join(lines) + "\n", usage, warnings, diff)


def _warnings(best: Best) -> Iterator[str]:
    flags = [
        " ".join(flag) for flag in Arguments(best.user_arguments).flags if any(map(looks_unexpanded, flag))
    ]
    if flags and not best.script:  # the shell has expanded a captured command
        yield (
            f"These arguments are quoted as plain text, so no shell will expand them: {', '.join(flags)}. "
            "Put in their real values before you run this, or apply the diff to your own script."
        )
    # Flags that the user typed hold their whole model.
    was_typed = states_run_length(parse(best.user_arguments))
    if best.script:
        was_typed = best.script.trainer == MegatronLm.name
    if not (best.job.model.details.recorded or was_typed):
        yield UNRECORDED
    elif release_guard(best.job.model) and not best.user_arguments:
        yield NEEDS_RECENT
    if best.job.optimizer == "muon":
        yield MUON_NEEDS
    if best.stack.device == "cuda" and not best.kernels.fused and best.kernels.attention != "unfused":
        yield (
            "Run it with Transformer Engine. Under --transformer-impl local, Megatron-LM stores the whole "
            "attention matrix, which needs more memory than the trials did."
        )


def _groups(job: Job, config: Config, software: Software) -> dict[str, list[Words]]:
    batch = {"seq_length": job.seq_length, "global_batch_size": job.global_batch_size}
    optimizer = optimizer_values(job.optimizer) if job.optimizer == "muon" else {}
    model = model_values(job.model, job.seq_length) | release_guard(job.model)
    groups = {
        "Model": spell_all(model | hybrid.pattern_values(job.model, config)),
        "Job": spell_all(batch | precision_values(job.precision_name) | optimizer)
        + packing.packing_flags(job),
        "Tuned": [],
    }
    # Megatron-LM turns these two on by default, and then fails without Apex and Transformer Engine.
    if not software.gradient_accumulation_fusion:
        config = config.but(gradient_accumulation_fusion=False)
    if not software.transformer_engine:
        config = config.but(apply_rope_fusion=False)
    for name, flags in knob_flags(config, job.model, job.optimizer, job.precision_name).items():
        groups["Job" if KNOBS[name].held else "Tuned"] += for_release(flags, software)
    groups["Tuned"] += against_new_defaults(config, job.model, software)
    if "local" in (config.transformer_impl, config.attention_backend):  # PyTorch's norms refuse the default.
        groups["Job"].append(("--no-persist-layer-norm",))
    return groups
