"""Times the optimizer step under Adam, and under Muon at each Newton-Schulz batch size, on real ranks.

python benchmarks/muon.py [--model esm2-8m] [--gpus 2] [--backend cpu] [--steps 15]
"""

import gc
import os
import sys
import time
from statistics import quantiles

import click

from autotune.job.job import Job
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.units import GIB, format_gib

SEQ_LENGTH = 16  # the optimizer's work does not depend on the batch


def cases(job: Job) -> dict[str, tuple[Job, Config]]:
    muon = job.but(optimizer="muon")
    sizes = KNOBS["muon_ns_batch_size"].values(muon)
    return {"adam": (job, Config())} | {
        f"muon, batch {n}": (muon, Config(muon_ns_batch_size=n)) for n in sizes
    }


def measure(job: Job, software: Software, steps: int) -> None:
    """Runs on each rank."""
    from autotune.records.protocol import TrialRequest
    from autotune.trainers.rank_plan import rank_plan
    from autotune.trials import runtime
    from autotune.trials.plan import RankPlan

    def plan(case: Job, config: Config) -> RankPlan:
        return rank_plan(
            TrialRequest(job=case, config=config, software=software, warmup_steps=(), timed_steps=())
        )

    device = runtime.start(plan(job, Config()))
    runtime.join(device)
    import torch
    import torch.distributed as dist

    from autotune.trials.builtin.trainer import Trainer
    from autotune.trials.memory import Peak, forget_existing_objects

    for name, (case, config) in cases(job).items():
        forget_existing_objects()
        trainer = Trainer(plan(case, config), device)
        peak, times_ms = Peak(device), []
        with peak.watch():
            for _ in range(2):
                trainer.step("warmup", 1)
        for _ in range(steps):  # again and again on the last gradients
            dist.barrier()
            torch.cuda.synchronize()
            start = time.perf_counter()
            trainer.optimizer.step()
            torch.cuda.synchronize()
            times_ms.append(trainer.reduce(time.perf_counter() - start, dist.ReduceOp.MAX) * 1000)
        low, middle, high = quantiles(times_ms)
        memory = format_gib(trainer.reduce(peak.allocated_bytes, dist.ReduceOp.MAX) / GIB)
        if dist.get_rank() == 0:
            print(f"| {name} | {middle:.1f} | {low:.1f} to {high:.1f} | {memory} |", flush=True)
        del trainer
        gc.collect()
    dist.barrier()
    runtime.leave(0)


@click.command(help=__doc__)
@click.option("--model", default="esm2-8m")
@click.option("--gpus", default=2)
@click.option("--backend", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--steps", type=click.IntRange(2), default=15)
def main(model: str, gpus: int, backend: str, steps: int) -> None:
    from autotune.cluster.selection import select_resources
    from autotune.launch.program import Program
    from autotune.launch.rank_group import run_ranks

    resources = select_resources(backend, gpus)
    job = make_job(model, gpus, gpu_type=resources.gpu, seq_length=SEQ_LENGTH, global_batch_size=gpus)
    resources.check_job(job.but(optimizer="muon"))
    print(f"{job.model.name} on {gpus} x {job.gpu_type}, {resources.versions}\n")
    print("| Optimizer | Step, median ms | Quartiles | Peak allocated |\n|---|--:|--:|--:|", flush=True)
    arguments = [job.model_dump_json(), resources.software.model_dump_json(), str(steps)]
    sys.exit(run_ranks(resources, gpus, Program(arguments=[__file__, *arguments])))


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        measure(
            Job.model_validate_json(sys.argv[1]), Software.model_validate_json(sys.argv[2]), int(sys.argv[3])
        )
    main()
