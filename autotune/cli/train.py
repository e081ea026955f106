"""`autotune train` runs a tuned config, to show that its figures hold."""

import json
import math
from dataclasses import asdict
from pathlib import Path

import click

from autotune.cli.options import choice
from autotune.cluster.interpreter import choose_interpreter
from autotune.cluster.selection import select_resources
from autotune.errors import AutotuneError, InputError
from autotune.job.job import Job
from autotune.job.software import plain_torch
from autotune.launch.program import builtin_program
from autotune.launch.rank_group import run_ranks
from autotune.models.details import UNRECORDED
from autotune.records.best import load_best
from autotune.records.protocol import TrialRequest
from autotune.space.rules import check_config
from autotune.trainers.builtin.adapter import check_trainable, check_whole_model, trainable_config
from autotune.trainers.builtin.settings import add_users_settings
from autotune.trainers.rank_plan import rank_plan
from autotune.units import GIB, format_gib

# The weights, gradients and Adam's state need this much in all, however they are sharded.
LEAST_BYTES_PER_PARAMETER = 16
BYTES_PER_FROZEN_PARAMETER = 2


@click.command(
    epilog="""\b
Examples:
  autotune train best.yaml --steps 20
  autotune train best.yaml --data proteins.fasta.gz --steps 500"""
)
@click.argument("best_file", metavar="BEST.YAML", type=click.Path(path_type=Path))
@click.option(
    "--data", type=click.Path(path_type=Path), metavar="FILE", help="FASTA, for ESM-2. [synthetic tokens]"
)
@click.option("--steps", type=click.IntRange(1, 10**9), default=20, metavar="N", help="Updates to run. [20]")
@click.option("--lr", type=float, metavar="RATE", help="A constant learning rate. [the trials']")
@click.option("--seed", type=int, default=0, metavar="N", help="For the weights and the data. [0]")
@click.option(
    "--backend", type=choice("cuda", "cpu"), metavar="NAME", help="cuda or cpu. [as it was tuned for]"
)
@click.option("--python", metavar="PATH", help="The interpreter to train in. [as for a study]")
def command(
    best_file: Path,
    data: Path | None,
    steps: int,
    lr: float | None,
    seed: int,
    backend: str | None,
    python: str | None,
) -> None:
    """Trains with the code and config that were measured, and compares speed and memory with best.yaml's.

    It starts from random weights and saves nothing.
    """
    from autotune.trials.builtin.train import Run

    if lr is not None and not 0 < lr < math.inf:
        raise InputError(f"--lr must be a number above zero, not {lr}.")
    best = load_best(best_file)
    job, config = best.job, best.config
    corpus = f"{_count_proteins(data, job, steps):,} proteins from {data}" if data else "synthetic tokens"

    wanted = backend or ("cpu" if best.result.backend == "cpu" else "auto")
    resources = select_resources(wanted, job.gpus, interpreter=choose_interpreter(python))
    if resources.backend == "predict":
        raise AutotuneError(
            f"No GPU is visible, and {best_file} is for {job.gpus} x {job.gpu_type}. "
            "Run it on those GPUs, or try a small model with `--backend cpu`."
        )
    if backend is None and resources.backend == "cuda" and resources.gpu.name != job.gpu_type:
        click.echo(
            f"Note: the config was tuned for {job.gpu_type}, and these are {resources.gpu.name}.", err=True
        )
    state_gib = least_state_gib(job)
    if resources.backend == "cpu" and state_gib > (resources.host_memory_gib or math.inf):
        raise InputError(f"{job.model.name} needs over {format_gib(state_gib)}, more than this machine has.")
    resources.check_job(job)
    software = resources.software
    if software.standin_kernels and not best.software.transformer_engine:
        software = plain_torch("cpu")  # This is the software that it was tuned on.
    check_trainable(job, software)
    check_whole_model(job)
    if not job.model.details.recorded:
        click.echo(f"Note: {UNRECORDED}", err=True)
    config, left_out = trainable_config(job, software, config)
    for name, why in left_out.items():
        click.echo(f"Note: it trains without {name}. {why}", err=True)
    check_config(job, software, config)
    # Few configs depend on the bf16 moments kernel, and a predicted study does not record it.
    if software.but(bf16_moments_kernel=best.stack.bf16_moments_kernel) != best.stack:
        click.echo("Note: best.yaml was tuned for other software, so speed and memory may differ.", err=True)

    click.echo(f"Training {job}\nConfig: {config}\nData: {corpus}")
    request = TrialRequest(
        job=job, config=config, software=software, seed=seed, warmup_steps=(), timed_steps=()
    )
    plan = rank_plan(request)
    add_users_settings(plan.trainer, best.user_arguments, as_in_trials=True)
    if lr:
        plan.trainer["optimizer"]["lr"] = lr
    figures = {"evidence", "backend", "tokens_per_s_per_gpu", "peak_memory_gib", "memory_budget_gib"}
    run = Run(steps=steps, global_batch_size=job.global_batch_size, **best.result.model_dump(include=figures))
    paths = [data.resolve()] if data else []
    arguments = [json.dumps(asdict(plan)), json.dumps(asdict(run)), *map(str, paths)]
    program = builtin_program(resources.python, "builtin.train", arguments, config.env(job) | best.env)
    if run_ranks(resources, job.gpus, program, paths):
        raise AutotuneError("Training failed. The ranks' output is above.")


def least_state_gib(job: Job) -> float:
    frozen = job.model.parameters if job.lora else 0
    return (job.trainable_parameters * LEAST_BYTES_PER_PARAMETER + frozen * BYTES_PER_FROZEN_PARAMETER) / GIB


def _count_proteins(data: Path, job: Job, steps: int) -> int:
    """Reads what the ranks will, so that a bad file is refused before they start."""
    from autotune.trials.builtin.train import proteins_to_read
    from autotune.trials.esm2.esm2_data import VOCAB_SIZE, FastaError, read_proteins

    if job.model.family != "esm2" or job.model.vocab_size != VOCAB_SIZE:
        raise InputError(
            f"--data takes proteins for ESM-2. {job.model.name} trains on synthetic tokens only."
        )
    if job.seq_length < 3:
        raise InputError(f"A sequence length of {job.seq_length} leaves no room for a residue.")
    try:
        return len(
            read_proteins(data, proteins_to_read(steps * job.global_batch_size, job.seq_length, job.packed))
        )
    except FastaError as error:
        raise InputError(str(error)) from None
