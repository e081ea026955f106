"""Tests what a study makes of a winner that cannot resume the baseline's checkpoint, or restore its own."""

from dataclasses import replace

import pytest
from scripted import as_predicted, failed, problem, run

from autotune.knobs.config import Config
from autotune.records.result import Rehearsal
from autotune.records.resume import Checkpoint, Resume
from autotune.records.script import Script
from autotune.study.cost import STARTUP_S, predicted_resume_s
from autotune.study.resume_check import RESUME

OWN = Config(
    tensor_model_parallel_size=8,
    sequence_parallel=True,
    recompute_granularity="full",
    recompute_method="uniform",
    recompute_num_layers=1,
)
SCRIPT = Script(command=("bash", "train.sh"), cwd="/", trainer="megatron-lm", path="train.py", digest="")
# As when Adam's moments are lost: the first step after the load is right, and the next are not.
DRIFTS = {"losses": (3.5, 3.02, 2.53)}


def resuming(format="torch_dist reshardable", **setup):
    of = problem(baseline=OWN)
    checkpoint = Checkpoint(format=format, folder="checkpoints", config=OWN)
    setup = {"resume": Resume(checkpoint=checkpoint), "saved_under": OWN, "script": SCRIPT} | setup
    same_padding = of.candidates.table.tp == 8
    return replace(of, setup=of.setup.but(**setup), candidates=of.candidates.take(same_padding.nonzero()[0]))


def loading(outcome):
    """Trials go as predicted, but `outcome` has the last word on those that load a checkpoint."""
    return lambda spec: outcome(spec, as_predicted(spec)) if spec.loads is not None else as_predicted(spec)


def check_of(study, config):
    return next(c for c in study.recommendation.checks if (c.config, c.name) == (config, RESUME))


@pytest.fixture(scope="module")
def healthy():
    return run(as_predicted, resuming())


def test_the_baseline_saves_and_the_winner_loads(healthy):
    winner = healthy.recommendation.winner.config
    save, load = healthy.trials[-2:]
    assert (save.config, save.saves) == (OWN, "torch_dist reshardable")
    assert (load.config, load.loads, load.job) == (winner, save.number, save.job)
    assert winner != OWN and check_of(healthy, winner).status == "passed"


@pytest.mark.parametrize("damage", [lambda r: r.but(**DRIFTS), lambda r: failed("crash", "Shape mismatch")])
def test_a_winner_that_does_not_resume_gives_way_to_the_next(healthy, damage):
    first = healthy.recommendation.winner.config
    study = run(loading(lambda spec, r: damage(r) if spec.config == first else r), resuming())
    winner = study.recommendation.winner.config
    assert winner != first and check_of(study, first).status == "failed"
    assert any(said.startswith(f"DISQUALIFIED: `{first}`") for said in study.recommendation.warnings)
    assert first not in [point.config for point in study.front]


def test_where_nothing_else_resumes_the_baseline_wins():
    answer = run(loading(lambda spec, r: r if spec.config == OWN else r.but(**DRIFTS)), resuming())
    assert answer.recommendation.winner.config == OWN and answer.recommendation.keep_baseline


def test_a_load_that_the_baseline_fails_too_is_not_the_winners_fault(healthy):
    study = run(loading(lambda spec, r: failed("bad_numerics")), resuming())
    winner = study.recommendation.winner.config
    assert winner == healthy.recommendation.winner.config and check_of(study, winner).status == "not tried"
    assert RESUME in study.recommendation.doubts[-1]


def test_loaded_weights_are_compared_with_the_baselines_own_load():
    study = run(loading(lambda spec, r: r.but(**DRIFTS)), resuming("torch_dist weights"))
    assert check_of(study, study.recommendation.winner.config).status == "passed"
    study = run(
        loading(lambda spec, r: r.but(**DRIFTS) if spec.config == OWN else r), resuming("torch_dist weights")
    )
    assert study.recommendation.winner.config == OWN


def test_a_study_that_ends_between_the_save_and_the_load_saves_again(tmp_path):
    stopped = run(loading(lambda spec, r: failed("interrupted")), resuming(), path=tmp_path / "journal.log")
    assert check_of(stopped, stopped.recommendation.winner.config).status == "not tried"
    study = run(as_predicted, resuming(), path=tmp_path / "journal.log")
    save, load = study.trials[len(stopped.trials) :]
    assert save.saves and load.loads == save.number
    assert check_of(study, study.recommendation.winner.config).status == "passed"
    assert run(as_predicted, resuming(), path=tmp_path / "journal.log").trials == study.trials


@pytest.mark.parametrize(
    ("setup", "reason"), [({"checkpoint": False}, "--no-checkpoint"), ({"script": None}, "built-in trainer")]
)
def test_what_is_not_tried_costs_nothing_and_says_why(healthy, setup, reason):
    of, winner = resuming(**setup), healthy.recommendation.winner.config
    study = run(as_predicted, of)
    assert reason in check_of(study, winner).detail and not any(trial.saves for trial in study.trials)
    assert predicted_resume_s(of.setup, winner) == 0
    assert predicted_resume_s(healthy.setup, winner) > 2 * STARTUP_S["cuda"]


@pytest.mark.parametrize("name", ["checkpoint save", "checkpoint load"])
def test_a_winner_that_cannot_save_and_restore_where_the_baseline_can_is_disqualified(name):
    first = run(as_predicted, problem(baseline=OWN)).recommendation.winner.config

    def answer(spec):
        broken = {"rehearsals": (Rehearsal(name=name, error="The loaded master weights differ."),)}
        return as_predicted(spec).but(**broken if spec.config == first else {})

    answer = run(answer, problem(baseline=OWN)).recommendation
    assert answer.winner.config != first
    assert any("The baseline saves and loads a checkpoint" in said for said in answer.warnings)
