import os
import shutil
import subprocess

import pytest

pytest_plugins = ["machines"]

# CPU ranks run the same layers in every lane, unless a test asks for Transformer Engine's.
os.environ["AUTOTUNE_TE_STANDIN"] = "0"
# Hundreds of predicted studies would each import Megatron. The tests of the start check turn it on.
os.environ["AUTOTUNE_START_CHECK"] = "0"
# Hundreds of commands would each compile the project again. It would also hide what a study writes.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def has_gpu():
    return (
        bool(shutil.which("nvidia-smi"))
        and subprocess.run(["nvidia-smi"], capture_output=True).returncode == 0
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")
