"""ESM-2 15B at full size, through the trial's own code and Transformer Engine's layers, on meta tensors."""

import pytest
from support import autotune, needs_te_standin
from trial_runs import assert_in_force, request, run_trials

from autotune.records.best import load_best
from autotune.units import GIB

pytestmark = [pytest.mark.megatron, needs_te_standin]


def test_the_winning_config_builds_and_steps(tmp_path):
    study = autotune("--model", "esm2-15b", "--gpus", 8, "--backend", "predict", "--out", tmp_path / "study")
    assert study.returncode == 0, study.stderr
    best = load_best(tmp_path / "study")
    config = best.config.but(tp_comm_overlap=False)  # its buffers have no stand-in
    stages = config.pipeline_model_parallel_size
    one = request(best.job, config, software=best.software, meta=True, timed_steps=(stages, stages))

    (report,) = run_trials(tmp_path, {"meta": one})["meta"]

    assert len(report.steps) == 2
    assert_in_force(report, config)
    assert report.peak_allocated_bytes / GIB == pytest.approx(best.result.stage_allocated_gib[0], rel=0.02)
