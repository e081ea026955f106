"""Keeps a rank on its GPU's NUMA node, so that offloaded tensors do not cross between sockets."""

import json
import os

CORES_VARIABLE = "AUTOTUNE_NEAR_CORES"  # It lists the cores near each local rank's GPU.


def bind_near_gpu() -> None:
    """Binds this process to those cores. Later threads inherit that, and new memory is placed near them."""
    if CORES_VARIABLE not in os.environ:
        return
    every = json.loads(os.environ[CORES_VARIABLE])
    near = every[int(os.environ["LOCAL_RANK"])]
    granted = os.sched_getaffinity(0).intersection(near)
    if len(granted) >= every.count(near):  # Slurm may have granted fewer cores there than ranks.
        os.sched_setaffinity(0, granted)
