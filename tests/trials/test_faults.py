"""Tests what a rank says when something goes wrong."""

import pytest
from support import tiny_job
from trial_runs import PROBE, launch, request, run_trials

from autotune.knobs.config import Config
from autotune.records.protocol import RankError
from autotune.trials.files import error_path, report_path

pytestmark = pytest.mark.slow

JOB = tiny_job(num_layers=2)
PLAIN = Config(micro_batch_size=4)


def failed(root, name, one, rank=0):
    assert launch(root, {name: one}, program=PROBE).returncode != 0
    assert not report_path(root / name, rank).exists()
    return RankError.model_validate_json(error_path(root / name, rank).read_text())


def test_a_knob_that_megatron_overrides_fails_the_trial(tmp_path):
    """Megatron-Bridge#5365."""
    error = failed(
        tmp_path, "overridden", request(JOB, PLAIN.but(grad_reduce_in_fp32=False), meta=True, steps=1)
    )
    assert error.kind == "ConfigMismatchError"
    assert error.message == "grad_reduce_in_fp32 is True in Megatron's ddp config, not False."


def test_a_config_that_megatron_rejects_fails_in_the_build(tmp_path):
    error = failed(tmp_path, "rejected", request(JOB, PLAIN.but(recompute_granularity="full"), meta=True))
    assert (error.phase, error.kind) == ("build", "ValueError")
    assert "recompute_method" in error.message


def test_a_rank_that_raises_exits_while_its_peer_waits_for_it(tmp_path):
    """DeepSpeed#4100."""
    error = failed(tmp_path, "one-rank-fails", request(JOB, PLAIN), rank=1)
    assert (error.phase, error.kind) == ("timed", "OutOfMemoryError")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def planted(root):
    plain = request(JOB, PLAIN, steps=2)
    rehearsed = plain.but(rehearse=True)
    # The last leaves a rank inside a collective, so nothing can follow it.
    requests = dict.fromkeys(("skips-updates", "one-rank-skips", "one-rank-rounds"), plain)
    requests |= {"load-restores-nothing": rehearsed, "save-fails": rehearsed}
    return run_trials(root, requests, program=PROBE)


def test_updates_that_report_success_and_change_nothing_are_not_counted(planted):
    """Megatron-LM#663."""
    assert [step.applied for report in planted["skips-updates"] for step in report.steps] == [False] * 4


def test_one_ranks_unchanged_sample_counts_only_if_its_weights_are_in_fp32(planted):
    """An unchanged 16-bit sample proves nothing, since most of an honest update rounds away."""
    assert not any(step.applied for step in planted["one-rank-skips"][1].steps)
    assert all(step.applied for report in planted["one-rank-rounds"] for step in report.steps)


def test_a_load_that_restores_nothing_is_noticed(planted):
    load = planted["load-restores-nothing"][0].rehearsals[-1]
    assert load.name == "checkpoint load"
    assert "master weights differ" in load.error


def test_a_save_that_fails_on_one_rank_is_reported_by_all(planted, root):
    """Megatron-LM#1509."""
    for report in planted["save-fails"]:
        evaluation, save = report.rehearsals
        assert evaluation.error is None
        assert save.error.startswith("OutOfMemoryError on rank 1: CUDA out of memory.")
    assert not (root / "save-fails" / "checkpoint").exists()
