"""`autotune train`, from a real study's best.yaml."""

import gzip
import json
import os
import re

import numpy as np
import pytest
from support import TINY_ESM, autotune

from autotune.records.best import load_best

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def write_proteins(path):
    """Repeats of a few motifs, some longer than the model's limit, saved as untidily as people do."""
    random = np.random.default_rng(0)
    lines = []
    for number in range(100):
        protein = "".join(random.choice(["MKLLA", "GGSGG", "LEEAL"], size=random.integers(4, 30)))
        lines += [f">protein {number}", *re.findall(".{1,60}", protein.lower()), ""]
    path.write_bytes(gzip.compress("\r\n".join(lines).encode()))
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("train")
    (root / "config.json").write_text(json.dumps(TINY_ESM))
    job = ["--model", root / "config.json", "--gpus", 2, "--seq-length", 64, "--global-batch-size", 8]
    done = autotune(*job, "--backend", "cpu", "--trials", 2, "--no-confirm", "--out", root / "study")
    assert done.returncode == 0, done.stderr
    return root / "study"


def test_the_loss_falls_on_proteins_and_memory_is_as_promised(study, tmp_path):
    data = write_proteins(tmp_path / "my proteins.fasta.gz")
    done = autotune("train", study / "best.yaml", "--data", data.name, "--steps", 15, cwd=tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +([\d.]+) ", done.stdout, re.MULTILINE)]
    assert len(losses) == 15
    assert np.mean(losses[-3:]) < 0.85 * losses[0]
    assert "100 proteins" in done.stdout
    assert re.search(r"Speed: .* against best.yaml's measured", done.stdout)
    assert abs(float(re.search(r"Memory: .* ([-+][\d.]+)% against", done.stdout)[1])) < 5
    peak_mib = float(re.search(r"Memory: ([\d.]+) MiB", done.stdout)[1])
    assert peak_mib == pytest.approx(load_best(study).result.peak_memory_gib * 1024, rel=0.05)


def test_without_data_it_trains_on_synthetic_tokens(study):
    done = autotune("train", study, "--steps", 2)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr == ""
    assert "synthetic tokens" in done.stdout
    assert "Run more to compare" in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--data", "config.json"], "line 1: this is not FASTA"), (["--lr", "nan"], "above zero")],
)
def test_bad_input_is_refused_before_any_rank_starts(study, flags, message):
    done = autotune("train", study, *flags, cwd=study.parent)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_config_for_gpus_is_not_quietly_run_on_a_cpu(tmp_path):
    job = ["--model", "llama3-70b", "--gpus", 64, "--space", "memory"]
    assert autotune(*job, "--backend", "predict", "--out", tmp_path / "study").returncode == 0
    done = autotune("train", tmp_path / "study", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1
    assert "No GPU is visible" in done.stderr
    assert "--backend cpu" in done.stderr
