"""Trials that run one after another in the same real processes. None may be left (see conftest.py)."""

import json
from contextlib import closing

import pytest

pytestmark = [pytest.mark.megatron, pytest.mark.slow, pytest.mark.extended]
LAYOUTS = (
    {"micro_batch_size": 2, "overlap_grad_reduce": True, "overlap_param_gather": True},
    {"tensor_model_parallel_size": 2},
    {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2},
)


def run_each(trainer, study, *knobs, **changes):
    """Each trial's outcome and log, and how many sets of processes they took."""
    with closing(trainer.runner(study)) as runner:
        requests = [trainer.request(**each).but(fresh=False, stay=True, **changes) for each in knobs]
        outcomes = [runner.run(request, study / str(n), 0.1) for n, request in enumerate(requests)]
    logs = [(study / str(n) / "trial.log").read_text() for n in range(len(knobs))]
    pids = {json.loads(path.read_text())["pid"] for path in study.glob("*/rank0.progress.json")}
    return outcomes, logs, len(pids)


def test_a_trial_has_the_same_peak_and_losses_in_reused_processes_as_in_fresh_ones(trainer, tmp_path):
    steps = {"measure_memory": True, "timed_steps": (2,), "warmup_steps": (2,)}
    outcomes, logs, launches = run_each(trainer, tmp_path, *LAYOUTS, LAYOUTS[0], **steps)
    assert [outcome.failure for outcome in outcomes] == [None] * 4
    assert ([outcome.reused for outcome in outcomes], launches) == ([False, True, True, True], 1)
    assert [log.count("Step 1 ") for log in logs] == [1] * 4
    for fresh, reused in zip(outcomes[0].reports, outcomes[-1].reports, strict=True):
        assert reused.peak_allocated_bytes == pytest.approx(fresh.peak_allocated_bytes, rel=0.005)
        assert [step.loss for step in reused.steps] == [step.loss for step in fresh.steps]


@pytest.mark.parametrize("trainer", ["built-in"], indirect=True)
def test_memory_that_does_not_come_back_means_new_processes(trainer, tmp_path, plant):
    plant("kept = []; at_timed_step(lambda: rank and kept.append(sys.modules['torch'].empty(2**18)))")
    outcomes, logs, launches = run_each(trainer, tmp_path, {}, {})
    assert ([(outcome.failure, outcome.reused) for outcome in outcomes], launches) == ([(None, False)] * 2, 2)
    assert "starts new processes: rank 1 still holds 2,1" in logs[0]


@pytest.mark.parametrize("trainer", ["built-in"], indirect=True)
def test_a_failure_that_only_reuse_causes_is_not_the_configs_and_ends_reuse(trainer, tmp_path, plant):
    plant("""
        builds = []
        def build_once():
            builds.append(folder)
            assert len(builds) == 1, "already initialized"
        at_phase("build", build_once)
    """)
    outcomes, logs, _ = run_each(trainer, tmp_path, {}, {}, {})
    assert [(outcome.failure, outcome.reused) for outcome in outcomes] == [(None, False)] * 3
    assert ["already initialized" in log for log in logs] == [False, True, False]
