"""`autotune selftest`. CI also runs the whole of it."""

import json
import os

import pytest
from support import autotune

from autotune.cluster.resources import Resources
from autotune.cluster.selection import select_resources
from autotune.job.gpus import load_gpu
from autotune.knobs.config import KNOBS
from autotune.selftest.cases import cases
from autotune.selftest.run import SelfTest

# Megatron accepts the knob and recomputes nothing, and a rank prints a secret.
PLANT = """
import os, sys

def watch(event, details):
    parallel = sys.modules.get("megatron.core.tensor_parallel")
    if event == "os.rename" and hasattr(parallel, "checkpoint"):
        parallel.checkpoint = lambda function, _, *inputs: function(*inputs)
        print("Logged in as not-for-the-file, at https://me:nor-this@example.org")

sys.addaudithook(watch)
"""


def test_every_searched_knob_has_a_case():
    covered = {name for case in cases(select_resources("cpu", 1)) for name in case.changes}
    assert covered == {name for name, knob in KNOBS.items() if not knob.held}


@pytest.mark.slow
def test_it_passes_what_works_catches_a_knob_that_does_nothing_and_keeps_no_secret(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PLANT)
    (folder := tmp_path / "here").mkdir()
    env = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "HUB_TOKEN": "not-for-the-file",
        "CUDA_VISIBLE_DEVICES": "",
    }
    knobs = ("grad_reduce_in_fp32", "recompute_method", "tensor_model_parallel_size")

    done = autotune("selftest", "--gpus", 1, *(f"--knob={name}" for name in knobs), cwd=folder, env=env)

    (file,) = folder.iterdir()
    text = file.read_text()
    rows = {line.split()[0]: line for line in json.loads(text)["table"]}
    assert (done.returncode, done.stderr) == (1, "")
    assert "passed" in rows["grad_reduce_in_fp32"] and "less memory" in rows["grad_reduce_in_fp32"]
    assert (
        "FAILED" in rows["recompute_granularity"] and "expected less memory" in rows["recompute_granularity"]
    )
    assert rows["Skipped"].startswith("Skipped tensor_model_parallel_size: ")
    assert "4 passed, 1 failed, 1 skipped." in text and rows["grad_reduce_in_fp32"] in done.stdout
    assert "Logged in as" in text and "not-for-the-file" not in text and "nor-this" not in text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--knob", "bucket"], "bucket_size"),
        (["--gpus", 3], "1 or even"),
        (["--out", "no/such.txt"], "--out"),
    ],
)
def test_bad_input_is_refused_before_any_trial(tmp_path, flags, words):
    done = autotune("selftest", *flags, cwd=tmp_path)
    assert (done.returncode, words in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_on_an_older_gpu_the_precisions_that_it_lacks_are_skipped(tmp_path):
    versions = {"transformer-engine": "2.16.1", "megatron-core": "0.16.1"}
    resources = Resources(backend="cuda", gpu=load_gpu("a100-80gb"), gpus_per_node=8, versions=versions)
    test = SelfTest(resources, 8, tmp_path)
    skipped = {case.name: why for case in cases(resources) if (why := test.why_not(case))}
    assert "Blackwell" in skipped["fp4_param_gather"] and "fp8_param_gather" in skipped
    assert not {"tp_comm_overlap", "cpu_offloading_num_layers", "context_parallel_size"} & skipped.keys()
