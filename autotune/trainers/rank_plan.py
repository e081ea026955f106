"""Turns a trial's request into plain data for its ranks, which cannot import the driver's types."""

import json
from dataclasses import asdict
from pathlib import Path

from autotune.files import write_atomic
from autotune.knobs.config import KNOBS
from autotune.knobs.kernels import kernels_of
from autotune.records.protocol import REQUEST_FILE, TrialRequest
from autotune.trainers.registry import BUILTIN, TARGETS
from autotune.trainers.values.knobs import concerns, megatron_values
from autotune.trials.files import DATA_CACHE_FOLDER, PLAN_FILE
from autotune.trials.plan import RankPlan

# The request's fields that the plan repeats unchanged.
_AS_REQUESTED = {
    *("seed", "meta_rank", "warmup_steps", "timed_steps", "give_up_above_s", "measure_memory", "profile"),
    *("rehearse", "why_no_checkpoint", "save_after", "load_from", "stay"),
}


def rank_plan(request: TrialRequest, data_cache: Path | None = None) -> RankPlan:
    job, config, software = request.job, request.config, request.software
    expected = megatron_values(job, config, software)
    adapter = TARGETS[request.script.trainer] if request.script else BUILTIN
    if request.script:
        # Held knobs are not checked, since the script may have other defaults for them than we assume.
        expected = {
            name: value
            for name, value in expected.items()
            if not KNOBS[name].held and concerns(KNOBS[name], job)
        }
    return RankPlan(
        **request.model_dump(mode="json", include=_AS_REQUESTED),
        device="meta" if request.meta else software.device,
        ranks=job.gpus,
        compute_capability=RankPlan.compute_capability
        if job.gpu_type == "cpu"
        else job.gpu.compute_capability,
        transformer_engine=software.transformer_engine,
        fused_attention=kernels_of(config, job, software).attention != "math",
        env=config.env(job),
        knobs=config.to_dict(),
        expected=expected,
        holders={name: list(KNOBS[name].holders) for name in expected},
        seq_length=job.seq_length,
        micro_batches=config.micro_batches(job),
        parameters=job.trainable_parameters,
        trainer=adapter.trial_settings(request, data_cache),
    )


def write_request(folder: Path, request: TrialRequest, data_cache: Path | None = None) -> None:
    """Writes the request, which `autotune rerun` reads, and the plan that the ranks read."""
    folder.mkdir(parents=True, exist_ok=True)
    write_atomic(folder / REQUEST_FILE, request.model_dump_json(indent=1))
    plan = rank_plan(request, data_cache or folder / DATA_CACHE_FOLDER)
    write_atomic(folder / PLAN_FILE, json.dumps(asdict(plan), indent=1))
