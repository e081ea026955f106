"""A script that cannot run under any config, through a real study and a real trace."""

import os

import pytest
from own_script import NEEDS_TRAINING, PATH, copy_project
from support import autotune

from autotune.storage.study_dir import load_study

pytestmark = [*NEEDS_TRAINING, pytest.mark.extended]
# Megatron's builder wraps whatever a mock data set raises in a plain `Exception`.
SCRIPT = """
import sys

import pretrain_tiny
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.training import get_tokenizer


def data_sets(sizes, vp_stage=None):
    sys.modules["megatron.core.datasets.helpers_cpp"] = None
    samples = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
    config = GPTDatasetConfig(random_seed=1, sequence_length=64, tokenizer=get_tokenizer(), **samples)
    return BlendedMegatronDatasetBuilder(MockGPTDataset, sizes, lambda: True, config).build()


pretrain_tiny.data_sets = data_sets
pretrain_tiny.main()
"""


def run(tmp_path, *arguments):
    project = copy_project(tmp_path)
    (project / "broken.py").write_text(SCRIPT)
    env = os.environ | {"PATH": PATH, "SCRIPT": "broken.py", "RANKS": "1"}
    done = autotune(*arguments, "--", "bash", "train.sh", cwd=project, env=env, timeout=600)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "ModuleNotFoundError" in done.stderr
    assert "helpers_cpp" in done.stderr
    return done.stderr


def test_a_study_stops_after_one_trial_with_the_root_cause(tmp_path):
    assert "trials cannot run here" in run(tmp_path, "--backend", "cpu", "--out", tmp_path / "study")
    (trial,) = load_study(tmp_path / "study").trials
    assert (trial.result.failure.cause, trial.result.failure.phase) == ("environment", "index")


def test_a_trace_does_not_blame_meta_tensors(tmp_path):
    assert "meta tensors" not in run(tmp_path, "predict", "--trace")
