"""A user's project for tests: a launch script, the file that it sources, and its training script."""

import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest

HAS_TRAINING = any(str(file).startswith("megatron/training/") for file in metadata.files("megatron-core"))
NEEDS_TRAINING = [
    pytest.mark.megatron,
    pytest.mark.slow,
    pytest.mark.skipif(not HAS_TRAINING, reason="this megatron-core wheel has no megatron.training"),
]
# As with the tests' environment activated.
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
LOOPBACK = {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "127.0.0.1:0", "PET_LOCAL_ADDR": "127.0.0.1"}


def needs_training(test):
    for mark in NEEDS_TRAINING:
        test = mark(test)
    return test


def copy_project(folder):
    source = Path(__file__).parents[1] / "scripts"
    return Path(shutil.copytree(source, folder / "my project", ignore=shutil.ignore_patterns("__pycache__")))


def contents(folder):
    """Every path below it, with each file's size and time."""
    return {
        str(path.relative_to(folder)): path.is_file() and (path.stat().st_size, path.stat().st_mtime_ns)
        for path in folder.rglob("*")
    }
