"""Reads a best.yaml as a run, so that `--from` takes autotune's own answer."""

import re
from pathlib import Path

from autotune.errors import InputError
from autotune.files import read_lines
from autotune.records.best import BEST_FILE, Best, load_best
from autotune.trainers.user_run import UserRun
from autotune.trainers.values import others
from autotune.trainers.values.flags import parse

_OWN_KEYS = re.compile(r"(job|config|result):")


def read_best(path: Path) -> Best | None:
    """Returns None if the path is neither a best.yaml nor a study's folder."""
    if path.is_dir():
        return load_best(path) if (path / BEST_FILE).is_file() else None
    is_yaml = path.is_file() and path.suffix.lower() in (".yaml", ".yml")
    keys = {key[1] for line in read_lines(path) if (key := _OWN_KEYS.match(line))} if is_yaml else set()
    return load_best(path) if {"job", "config"} <= keys else None


def run_of(best: Best, gpus: int | None) -> UserRun:
    """The tuned config is the baseline. The user's other arguments go on into any export."""
    job, script = best.job, best.script
    if script and script.cannot_predict:
        raise InputError(
            f"autotune cannot predict its {'; '.join(script.unmodelled)}. Put your command after `--`."
        )
    return UserRun(
        trainer=script.trainer if script else None,
        model=job.model,
        gpus=gpus or job.gpus,
        own_gpus=job.gpus,
        gpus_per_node=job.gpus_per_node if gpus in (None, job.gpus) else None,
        gpu=job.gpu,
        software=best.software,
        seq_length=job.seq_length,
        global_batch_size=job.global_batch_size,
        optimizer=job.optimizer,
        precision=job.precision_name,
        lora=job.lora,
        packed=job.packed,
        documents=job.documents,
        config=best.config,
        own_config=best.config,
        arguments=best.user_arguments,
        was_typed=True,
        warnings=best.warnings,
        rules=others.rules(parse(best.user_arguments)),
    )
