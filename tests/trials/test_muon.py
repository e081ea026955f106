"""Muon, with its Newton-Schulz iterations batched."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
from export_cases import best_of
from support import TINY_ESM, autotune, tiny_job
from trial_runs import PROBE, assert_same_training, request, run_trials, trace

from autotune import megatron_configs
from autotune.errors import AutotuneError
from autotune.job.software import plain_torch
from autotune.knobs.config import Config
from autotune.records.best import load_best

pytestmark = pytest.mark.megatron
INSTALLED = find_spec("emerging_optimizers") is not None
needs_muon = pytest.mark.skipif(not INSTALLED, reason="needs the muon extra")

JOB = tiny_job(optimizer="muon")
PLAIN = Config(micro_batch_size=4)
BATCHED = PLAIN.but(muon_ns_batch_size=4)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("muon")


@pytest.fixture(scope="module")
def runs(root):
    overlaps = BATCHED.but(overlap_grad_reduce=True, overlap_param_gather=True, grad_reduce_in_fp32=False)
    requests = {
        "muon-single": request(JOB, PLAIN, steps=2, profile=True),
        "muon-batched": request(JOB, BATCHED, steps=2, profile=True),
        "held-single": request(JOB, PLAIN, steps=2),
        "held-batched": request(JOB, BATCHED, steps=2),
        "adam": request(JOB.but(optimizer="adam"), PLAIN, steps=2),
        "overlaps": request(JOB, overlaps, steps=3, rehearse=True),
        "tensor": request(JOB, BATCHED.but(tensor_model_parallel_size=2), steps=3),
    }
    return run_trials(root, requests, program=PROBE)


@needs_muon
def test_batched_and_unbatched_updates_agree_to_rounding(runs, root):
    """Both get the same gradients, since Newton-Schulz would magnify their last bits greatly."""
    for rank in range(2):
        single, batched = (
            np.load(root / name / f"update{rank}.npy") for name in ("held-single", "held-batched")
        )
        # Newton-Schulz runs in bf16, whose rounding is 0.4%.
        assert np.linalg.norm(batched - single) < 0.01 * np.linalg.norm(single)
    assert runs["held-batched"][0].effective_config["muon_ns_batch_size"] == 4
    assert runs["muon-single"][0].steps[1].grad_norm != pytest.approx(
        runs["adam"][0].steps[1].grad_norm, rel=0.1
    )


@needs_muon
def test_batching_replaces_many_products_by_few(runs, root):
    single, batched = (
        sum(event["name"] in ("aten::addmm", "aten::baddbmm") for event in trace(root / name))
        for name in ("muon-single", "muon-batched")
    )
    assert batched < 0.7 * single


@needs_muon
@pytest.mark.parametrize("name", ["muon-batched", "overlaps", "tensor"])
def test_muon_trains_the_same_under_other_knobs(runs, name):
    assert_same_training(runs[name], runs["muon-single"], loss=1e-3)
    assert [act.error for act in runs["overlaps"][0].rehearsals] == [None] * 3


@needs_muon
def test_a_study_tunes_the_batch_size_on_two_ranks(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_ESM))
    (tmp_path / "space.yaml").write_text("knobs: {micro_batch_size: [4], muon_ns_batch_size: [1, 4]}")
    job = ["--model", "config.json", "--gpus", 2, "--seq-length", 64, "--global-batch-size", 8]
    study = "--optimizer muon --backend cpu --space space.yaml --no-confirm --out study"
    done = autotune(*job, *study.split(), cwd=tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    best = load_best(tmp_path / "study")
    assert (best.job.optimizer, best.result.evidence) == ("muon", "measured")
    reports = [json.loads(path.read_text()) for path in (tmp_path / "study").rglob("rank0.json")]
    assert {report["effective_config"]["muon_ns_batch_size"] for report in reports} == {1, 4}


@pytest.mark.skipif(INSTALLED, reason="needs a stack without Muon")
@pytest.mark.filterwarnings("ignore")
def test_an_older_stack_is_told_which_versions_it_needs():
    with pytest.raises(AutotuneError, match=r"megatron-core 0\.20\.1 with emerging-optimizers 0\.3\.0"):
        megatron_configs(best_of(JOB, PLAIN, software=plain_torch("cpu")))
