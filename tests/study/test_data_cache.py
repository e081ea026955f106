"""A study has a data cache of its own, which starts empty whatever the script expects of its cache."""

import os
import subprocess
import sys

import pytest
from own_script import NEEDS_TRAINING, PATH, contents, copy_project
from support import autotune

from autotune.storage.study_dir import load_study

pytestmark = [*NEEDS_TRAINING, pytest.mark.extended]
SCRIPT = """
import pretrain_tiny
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.training import get_args, get_tokenizer


class Rows(GPTDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)["tokens"][[*range(64), 0]]


def data_sets(sizes, vp_stage=None):
    args = get_args()
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=64,
        tokenizer=get_tokenizer(),
        blend=(["corpus"], None),
        split="1,0,0",
        path_to_cache=args.data_cache_path,
        defer_npy_index_mmap=args.dataloader_defer_npy_index_mmap,
        **dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False),
    )
    return BlendedMegatronDatasetBuilder(Rows, sizes, lambda: True, config).build()


pretrain_tiny.data_sets = data_sets
pretrain_tiny.main()
"""
WRITE_CORPUS = """
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

builder = IndexedDatasetBuilder("corpus.bin")
for first in range(100):
    builder.add_document(torch.arange(first, first + 100), [100])
builder.finalize("corpus.idx")
"""


def test_a_script_that_never_builds_its_indices_is_measured(tmp_path):
    project = copy_project(tmp_path)
    (project / "indexed.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "-c", WRITE_CORPUS], cwd=project, check=True)
    before, env = contents(project), os.environ | {"PATH": PATH, "SCRIPT": "indexed.py", "RANKS": "1"}
    study = ["--backend=cpu", "--trials=1", "--no-confirm", "--out", tmp_path / "study"]
    command = ["bash", "train.sh", "--data-cache-path", "cache", "--dataloader-defer-npy-index-mmap"]
    done = autotune(*study, "--", *command, cwd=project, env=env, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {trial.result.failure for trial in load_study(tmp_path / "study").trials} == {None}
    assert contents(project) == before
