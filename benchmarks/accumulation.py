"""Measures the error of adding up a gradient in bf16, by the number of micro batches.

python benchmarks/accumulation.py [--trained-steps 30]

One CPU rank runs the built-in trainer. The last column needs no model: it adds one vector to itself, which
is the limit that ever larger micro batches approach, since their gradients agree ever more.
"""

import gc
import itertools
import os

import click

from autotune.job.job import Job
from autotune.job.software import plain_torch
from autotune.knobs.config import Config
from autotune.records.protocol import TrialRequest
from autotune.trainers.rank_plan import rank_plan
from autotune.trials import runtime
from autotune.trials.plan import RankPlan

DEPTHS = (4, 16, 32, 64, 128, 256, 512)
MICRO_BATCH, SEQ_LENGTH = 8, 64
MODELS = {
    "ESM-2": {"family": "esm2", "vocab_size": 33},
    "BERT": {"family": "bert", "vocab_size": 512, "max_position_embeddings": SEQ_LENGTH},
    "Llama": {"family": "llama", "vocab_size": 512},
}
SHAPE = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "hidden_dropout": 0}


def plan_of(name: str, in_fp32: bool) -> RankPlan:
    model = {"name": name, "attention_dropout": 0, **SHAPE, **MODELS[name]}
    batch = {"seq_length": SEQ_LENGTH, "global_batch_size": MICRO_BATCH * max(DEPTHS)}
    request = TrialRequest(
        job=Job.parse({"model": model, "gpus": 1, "gpu_type": "cpu", **batch}),
        config=Config(micro_batch_size=MICRO_BATCH, grad_reduce_in_fp32=in_fp32),
        software=plain_torch("cpu"),
        warmup_steps=(),
        timed_steps=(),
    )
    return rank_plan(request)


def errors(name: str, trained_steps: int) -> list[tuple[float, float]]:
    """Returns, at each depth, the error of the whole vector and that of its norm."""
    device = runtime.start(plan_of(name, True))
    from autotune.trials.builtin.trainer import Trainer

    exact = Trainer(plan_of(name, True), device)
    for _ in range(trained_steps):
        exact.step("warmup", 1)
    weights = [weight.clone() for weight in exact.model_weights()]
    exact_sums = running_sums(exact)
    gc.collect()  # the trainer leaves the collector off
    rounded = Trainer(plan_of(name, False), device)
    rounded.steps_done = trained_steps  # which chooses the samples
    for weight, trained in zip(rounded.model_weights(), weights, strict=True):
        weight.copy_(trained)
    return list(map(compare, running_sums(rounded), exact_sums))


def running_sums(trainer) -> list:
    """The gradient buffer after each of `DEPTHS` micro batches of one step."""
    import torch

    sums, done = [], itertools.count()

    def look() -> None:
        if next(done) in DEPTHS:
            sums.append(torch.cat([p.main_grad.double().flatten() for p in trainer.chunks[0].parameters()]))

    trainer.on_micro_batch = look
    trainer.step("timed", max(DEPTHS) + 1)
    return sums


def errors_of_equal_terms() -> list[tuple[float, float]]:
    import torch

    term = torch.randn(100_000, generator=torch.Generator().manual_seed(0)).bfloat16()
    total, found = torch.zeros_like(term), []
    for depth in range(1, max(DEPTHS) + 1):
        total += term
        if depth in DEPTHS:
            found.append(compare(total.double(), depth * term.double()))
    return found


def compare(rounded, exact) -> tuple[float, float]:
    return float((rounded - exact).norm() / exact.norm()), float(rounded.norm() / exact.norm() - 1)


@click.command(help=__doc__)
@click.option(
    "--trained-steps", default=30, help="Each model is measured at its first step, and after these."
)
def main(trained_steps: int) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    columns = {}
    for name in MODELS:
        for steps in (0, trained_steps):
            columns[f"{name}, step {steps + 1}"] = errors(name, steps)
    columns["Equal terms"] = errors_of_equal_terms()
    print("Error of the gradient vector (and of its norm)\n")
    print(f"| Micro batches | {' | '.join(columns)} |\n|--:|{'--:|' * len(columns)}")
    for depth, *cells in zip(DEPTHS, *columns.values(), strict=True):
        print(f"| {depth} | {' | '.join(f'{vector:.1%} ({norm:+.1%})' for vector, norm in cells)} |")


if __name__ == "__main__":
    main()
