"""Saves a checkpoint under one config and resumes it under another, through a Megatron-LM script."""

import json
import math
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from autotune.trainers.values.flags import spell_all
from autotune.trainers.values.job import optimizer_values, precision_values
from autotune.trainers.values.knobs import knob_flags
from autotune.trainers.values.model import model_values

SAVED_AT, LAST = 4, 7
# Rounding stays under these. A run that has lost only Adam's moments is several times as far off.
LOSS_GAP, NORM_GAP = 1e-3, 5e-2
_RUN = (
    "--tokenizer-type NullTokenizer --num-workers 0 --train-iters 20 --lr 3e-3 --lr-decay-style constant "
    f"--eval-iters 0 --eval-interval 100 --save-interval {SAVED_AT} --no-gradient-accumulation-fusion "
    "--min-offloaded-tensor-size 1024"
)


def flags_of(job, config):
    values = model_values(job.model, job.seq_length) | precision_values(job.precision_name)
    groups = spell_all(values | optimizer_values(job.optimizer))
    for flags in knob_flags(config, job.model, job.optimizer, job.precision_name).values():
        groups += flags
    batch = f"--seq-length {job.seq_length} --global-batch-size {job.global_batch_size}"
    return [word for group in groups for word in group] + f"{batch} {_RUN}".split()


class Runs:
    """Each distinct run happens once."""

    def __init__(self, root, server):
        self.root, self._server, self._done = root, server, {}

    def run(self, job, config, *more):
        """The answer of `forked_ranks.py`, with the run's folder. `{}` in a flag stands for that folder."""
        if (key := (job.model_dump_json(), config, more)) not in self._done:
            folder = self.root / str(len(self._done))
            folder.mkdir()
            flags = [*flags_of(job, config), *(flag.replace("{}", str(folder)) for flag in more)]
            run = {"folder": str(folder), "ranks": job.gpus, "flags": flags, "last": LAST}
            print(json.dumps(run | {"env": config.env(job)}), file=self._server.stdin, flush=True)
            self._done[key] = json.loads(self._server.stdout.readline()) | {"folder": folder}
        return self._done[key]

    def save(self, job, config, *flags):
        saved = self.run(job, config, *flags, "--save", "{}/saved")
        assert not saved["error"], saved["error"]
        return saved

    def resume(self, saved, job, config, *flags):
        return self.run(job, config, *flags, "--load", str(saved["folder"] / "saved"))


def _same_step(ours, theirs):
    """Each is an iteration, its loss and its gradient norm."""
    gaps = (0, LOSS_GAP, NORM_GAP)
    return all(math.isclose(a, b, rel_tol=gap) for a, b, gap in zip(ours, theirs, gaps, strict=True))


def difference(resumed, expected):
    """Returns how a resumed run left the expected one. It is empty if it did not."""
    if resumed["error"]:
        return resumed["error"]
    ours, theirs = resumed["steps"], expected["steps"][-(LAST - SAVED_AT) :]
    same = len(ours) == len(theirs) and all(map(_same_step, ours, theirs))
    return "" if same else f"It went {ours}, and not {theirs}."


@contextmanager
def forked_runs(root):
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "AUTOTUNE_TE_STANDIN": "1"}
    env["NVTE_CPU_OFFLOAD_V1"] = "1"  # fine-grained offload needs it before Transformer Engine is imported
    command = [sys.executable, "-P", str(Path(__file__).with_name("forked_ranks.py"))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (root / "server.log").open("w") as log,
        subprocess.Popen(command, env=os.environ | env, stderr=log, **pipes) as server,
    ):
        yield Runs(root, server)
