"""Runs `scripts/pretrain_tiny.py` many times on real CPU ranks, and imports Megatron only once for all.

Each line of standard input asks for a run, as JSON: its folder, ranks, flags and last iteration. The run's
ranks are forks of this process. Each line of standard output answers with its steps, or with its error.
"""

import argparse
import gc
import json
import multiprocessing
import os
import sys
import time
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

from autotune.trials.hooks import around
from autotune.trials.script import simulate

TIMEOUT_S = 300


def run_rank(rank, run):
    import torch.distributed as dist
    from megatron.training import get_args, training

    folder, steps = Path(run["folder"]), []
    with (folder / f"rank{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(run["env"], RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(run["ranks"]))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=run["ranks"])

    def train_step(original, *arguments, **options):
        result = original(*arguments, **options)
        iteration = get_args().curr_iteration + 1
        if rank == run["ranks"] - 1:  # the last pipeline stage has the loss
            steps.append((iteration, float(result[0]["lm loss"]), float(result[5])))
            (folder / "steps.json").write_text(json.dumps(steps))
        if iteration == run["last"]:
            dist.barrier()
            os._exit(0)
        return result

    around(training, "train_step", train_step)
    sys.argv[1:] = run["flags"]
    import_module("pretrain_tiny").main()


def answer(run):
    folder, fork = Path(run["folder"]), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, run)) for rank in range(run["ranks"])]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + TIMEOUT_S
    while (alive := [rank.sentinel for rank in ranks if rank.is_alive()]) and time.monotonic() < deadline:
        if any(rank.exitcode for rank in ranks):
            break
        wait(alive, timeout=1)
    failed = next((number for number, rank in enumerate(ranks) if rank.exitcode), 0)
    for rank in ranks:
        rank.kill()
        rank.join()
    steps = json.loads((folder / "steps.json").read_text()) if (folder / "steps.json").exists() else []
    if steps and steps[-1][0] == run["last"]:
        return {"steps": steps, "error": ""}
    return {"steps": steps, "error": (folder / f"rank{failed}.log").read_text()[-1500:] or "It hung."}


def read_flag_help_once():
    """Megatron parses its own source for each flag's help, which is half of a tiny run's time."""
    from megatron.training import argument_utils, arguments

    known = {}

    def remembered(original, factory, kind):
        if kind not in known:
            known[kind] = original(factory, kind)
        return known[kind]

    around(argument_utils.ArgumentGroupFactory, "_get_field_docstrings", remembered)
    arguments.add_megatron_arguments(argparse.ArgumentParser())


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    simulate.WATCHED_STEPS = 0  # tracking memory is slow
    simulate.arm()
    sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
    import_module("pretrain_tiny")
    read_flag_help_once()
    gc.freeze()
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=answers)
