"""One rank of `autotune train`: a tuned config, run by the code that measured it."""

import contextlib
import json
import math
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from .. import runtime
from ..affinity import bind_near_gpu
from ..errors import SetupError
from ..esm2.esm2_data import FastaError, masked_proteins, packed_proteins, read_proteins
from ..plan import RankPlan

# The first two steps allocate the optimizer's state and show the peak. Their times are not typical.
SETTLING_STEPS = 2
SHORT_PROTEIN = 64  # tokens
HEADER = "  step      loss  grad norm  tokens/s/GPU  peak memory"
ROW = "{:6}  {:8.4f}  {:9.3f}  {:12,.0f}  {:>11}"


@dataclass(frozen=True, kw_only=True)
class Run:
    """The run's length and best.yaml's figures, which the command line passes besides the plan."""

    steps: int
    global_batch_size: int
    evidence: str
    backend: str
    tokens_per_s_per_gpu: float | None
    peak_memory_gib: float | None
    memory_budget_gib: float | None


def proteins_to_read(rows: int, seq_length: int, packed: bool) -> int:
    """Packed rows need more proteins. If those are very short, some are used twice."""
    return rows * (max(seq_length // SHORT_PROTEIN, 1) if packed else 1)


def train(plan: RankPlan, run: Run, data: Path | None) -> None:
    device = runtime.start(plan)
    runtime.join(device)
    import torch
    import torch.distributed as dist

    from ..memory import Peak, forget_existing_objects
    from ..readback import read_back
    from .trainer import Trainer

    def say(text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)

    source, packed = None, bool(plan.trainer["packed_lengths"])
    if data:
        proteins = read_proteins(
            data, proteins_to_read(run.steps * run.global_batch_size, plan.seq_length, packed)
        )
        batch = plan.seq_length, run.global_batch_size, plan.seed
        ranks = plan.knobs["context_parallel_size"]
        source = packed_proteins(proteins, *batch, ranks) if packed else masked_proteins(proteins, *batch)
    forget_existing_objects()
    trainer = Trainer(plan, device, source)
    read_back(plan, trainer)

    say(HEADER)
    peak, speeds, real_speeds, peak_gib = Peak(device), [], [], 0.0
    for number in range(1, run.steps + 1):
        # Watching slows a CPU's steps, and on a GPU it is free.
        watched = device.type == "cuda" or number <= SETTLING_STEPS
        with peak.watch() if watched else contextlib.nullcontext():
            step = trainer.step("timed", plan.micro_batches)
        speeds.append(run.global_batch_size * plan.seq_length / plan.ranks / step.seconds)
        real_speeds.append(trainer.real_tokens / plan.ranks / step.seconds)
        peak_gib = trainer.reduce(peak.device_bytes, dist.ReduceOp.MAX) / 2**30
        say(ROW.format(number, step.loss, step.grad_norm, speeds[-1], _size(peak_gib)))
        if not math.isfinite(step.loss) or not step.applied:
            raise SetupError(f"Step {number} {'diverged' if step.applied else 'changed no weights'}.")

    say(f"Measured on {torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU ranks'}:")
    if run.steps > SETTLING_STEPS:
        say("\n".join(_comparison(run, plan.device, median(speeds[SETTLING_STEPS:]), peak_gib)))
        if data:
            say(f"Without padding: {median(real_speeds[SETTLING_STEPS:]):,.0f} real tokens/s/GPU (median)")
    else:
        say(f"Speed and memory settle after {SETTLING_STEPS} steps. Run more to compare them with best.yaml.")
    dist.barrier()


def _comparison(run: Run, device: str, speed: float, peak_gib: float) -> list[str]:
    lines = [f"Speed:  {speed:,.0f} tokens/s/GPU (median)", f"Memory: {_size(peak_gib)} at the peak"]
    if (run.backend == "cpu") != (device == "cpu"):
        lines.append("best.yaml's figures are for another kind of device, so they are not compared.")
    elif run.tokens_per_s_per_gpu and run.peak_memory_gib:
        against = f" against best.yaml's {run.evidence} "
        lines[0] += f", {speed / run.tokens_per_s_per_gpu - 1:+.1%}{against}{run.tokens_per_s_per_gpu:,.0f}"
        lines[1] += f", {peak_gib / run.peak_memory_gib - 1:+.1%}{against}{_size(run.peak_memory_gib)}"
        if run.memory_budget_gib and peak_gib > run.memory_budget_gib:
            lines.append(f"That is over the memory budget of {_size(run.memory_budget_gib)}.")
    return lines


def _size(gib: float) -> str:
    return f"{gib:.1f} GiB" if gib >= 1 else f"{gib * 1024:.1f} MiB"


def main(plan: str, run: str, data: str = "") -> int:
    try:
        train(RankPlan(**json.loads(plan)), Run(**json.loads(run)), Path(data) if data else None)
    except (SetupError, FastaError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    bind_near_gpu()
    runtime.leave(main(*sys.argv[1:]))
