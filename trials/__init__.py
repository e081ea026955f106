"""This package runs on each rank. It holds the probe, the built-in trainer, and the stand-ins for a GPU.

Ranks run in the user's Python, from 3.10 on, with nothing of ours installed. So this package imports only
the standard library, torch, numpy and Megatron, and itself by relative imports. It is `autotune.trials` to
the driver, and `autotune_trials` on a rank, where `startup/sitecustomize.py` loads it.
"""

from pathlib import Path

STARTUP_FOLDER = Path(__file__).with_name("startup")  # It goes first on PYTHONPATH.
ESM2_FOLDER = Path(__file__).with_name("esm2")
