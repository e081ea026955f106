import shutil
import subprocess

import pytest


def has_gpu():
    return (
        bool(shutil.which("nvidia-smi"))
        and subprocess.run(["nvidia-smi"], capture_output=True).returncode == 0
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")
