import itertools
import threading

import numpy as np
import pytest
from scripted import JOB, SPACE, as_predicted, failed, problem, run

from autotune.job.loading import make_job
from autotune.knobs.config import Config
from autotune.search.baseline import default_baseline
from autotune.search.beliefs import Learner
from autotune.search.optuna_samplers import OPTUNA_SAMPLERS, OptunaSampler
from autotune.search.posterior import DRAWS, Features, Groups, Measured, Prior, Spread, posterior
from autotune.search.sampler import GuidedSampler
from autotune.space.space import Space, load_space
from autotune.study.trial_spec import TrialSpec


def true_best(of, answer):
    results = [
        answer(TrialSpec(of.candidates.table.config(row), "search"))
        for row in range(len(of.candidates.table))
    ]
    return max(result.speed for result in results if of.setup.budget.admits(result))


def layout(config):
    return config.tensor_model_parallel_size, config.pipeline_model_parallel_size


def test_the_default_baseline_runs_first():
    first = run(as_predicted, problem(load_space("default")), trials=1, confirming=False).trials[0]
    usual = {"overlap_grad_reduce": True, "overlap_param_gather": True, "average_in_collective": True}
    layout = {"tensor_model_parallel_size": 4, "sequence_parallel": True, "tp_comm_overlap": True}
    assert first.role == "baseline"
    assert first.config.but(micro_batch_size=1) == Config(**usual, **layout)
    larger = first.config.but(micro_batch_size=2 * first.config.micro_batch_size)
    assert first.result.memory <= 72 < as_predicted(TrialSpec(larger, "search")).memory


def test_a_baseline_that_runs_out_of_memory_backs_off():
    study = run(lambda spec: as_predicted(spec, memory=1.4), confirming=False)
    assert study.trials[0].result.ran_out_of_memory
    assert study.setup.budget.admits(study.recommendation.baseline.result)


def test_a_failed_baseline_s_successor_waits_until_the_search_has_measured_memory():
    trials = run(lambda spec: as_predicted(spec, memory=1.5), confirming=False).trials
    first, second = (trial for trial in trials if trial.role == "baseline")
    assert first.result.ran_out_of_memory
    assert second.result.ok
    assert any(trial.result.ok for trial in trials[: second.number])


def test_a_baseline_with_far_more_room_than_predicted_steps_up():
    study = run(lambda spec: as_predicted(spec, memory=0.5), confirming=False)
    assert [trial.role for trial in study.trials[:2]] == ["baseline", "baseline"]
    assert study.recommendation.baseline.config == study.trials[1].config
    assert study.trials[1].predicted.memory > 72


def test_a_baseline_that_crashes_is_tried_without_tensor_parallel_overlap():
    of = problem(Space("overlap", {**SPACE.knobs, "tp_comm_overlap": "auto"}))
    study = run(
        lambda spec: failed("crash") if spec.config.tp_comm_overlap else as_predicted(spec),
        of,
        confirming=False,
    )
    assert study.trials[0].config.tp_comm_overlap
    assert study.recommendation.baseline.config == study.trials[0].config.but(tp_comm_overlap=False)


def test_the_baseline_keeps_clear_of_the_card_s_size():
    usual = run(as_predicted, trials=1, confirming=False).trials[0]
    card = 1.02 * usual.predicted.memory
    tight = problem(budget_gib=card, job=JOB.but(gpu=JOB.gpu.but(memory_gib=card))).candidates
    assert tight.fits[tight.table.find(usual.config)]
    assert default_baseline(tight) != usual.config


def test_a_large_job_s_baseline_is_an_expert_s():
    knobs = {
        "attention_backend": ("unfused", "flash"),
        "tensor_model_parallel_size": (4, 8, 16, 32),
        "pipeline_model_parallel_size": (1, 2, 4, 8),
        "context_parallel_size": (1, 2),
        "virtual_pipeline_model_parallel_size": "auto",
        "sequence_parallel": (True,),
        "grad_reduce_in_fp32": "auto",
    }
    job = make_job("gpt3-175b", 1024, global_batch_size=1024)
    config = default_baseline(problem(Space("large", knobs), job=job).candidates)
    assert config.tensor_model_parallel_size <= job.gpus_per_node
    assert config.context_parallel_size == 1
    assert config.virtual_pipeline_model_parallel_size
    assert (config.attention_backend, config.grad_reduce_in_fp32) == ("flash", True)


def test_it_stops_by_itself_at_the_best_and_never_repeats_a_config():
    of = problem()
    study = run(as_predicted, of, trials=100, confirming=False)
    configs = [trial.config for trial in study.trials]
    assert study.recommendation.stopped_because == "no untried config is likely to win"
    assert len(set(configs)) == len(configs) < len(of.candidates.table) / 4
    assert study.recommendation.winner.result.speed >= 0.99 * true_best(of, as_predicted)


@pytest.mark.parametrize(
    "answer",
    [
        lambda spec: as_predicted(spec, speed=spec.config.tensor_model_parallel_size**0.7),
        lambda spec: as_predicted(spec, speed=spec.config.micro_batch_size**-0.8),
        lambda spec: as_predicted(spec, speed=0.1, memory=1.6),
        lambda spec: as_predicted(spec, memory=0.6),
    ],
    ids=["tensor parallelism is fast", "small batches are fast", "slow and large", "lean"],
)
def test_it_recovers_from_a_badly_wrong_predictor(answer):
    of = problem()
    assert run(
        answer, of, trials=18, confirming=False
    ).recommendation.winner.result.speed >= 0.97 * true_best(of, answer)


def test_running_out_of_memory_rules_out_what_needs_more():
    """optuna#3472"""
    trials = run(lambda spec: as_predicted(spec, memory=1.7), confirming=False).trials
    full = [trial for trial in trials if trial.result.ran_out_of_memory]
    assert 1 <= len(full) <= 4
    assert any(trial.result.ok for trial in trials)
    for earlier in full:
        for later in trials[earlier.number + 1 :]:
            if layout(later.config) == layout(earlier.config):
                assert later.predicted.memory < earlier.predicted.memory


@pytest.mark.parametrize("figures", [True, False], ids=["memory is measured", "it is not"])
def test_running_out_of_memory_on_other_layouts_does_not_write_off_the_best(figures):
    candidates = problem().candidates
    best = candidates.fastest(candidates.fits)
    others = [
        row
        for row in np.flatnonzero(candidates.memory < 0.8 * candidates.memory[best])
        if layout(candidates.table.config(row)) != layout(candidates.table.config(best))
    ]
    slow = as_predicted(TrialSpec(candidates.table.config(others[-1]), "search"))
    results = dict.fromkeys(others[:2], failed("out_of_memory"))
    results[others[-1]] = slow if figures else slow.but(peak_memory_gib=None)
    untried = np.setdiff1d(np.arange(len(candidates.table)), list(results))
    proposal = GuidedSampler(candidates).choose(results, untried[:0], untried)
    assert proposal.promising
    assert candidates.speed[proposal.row] > 0.98 * candidates.speed[best]


@pytest.mark.parametrize("factor", [0.4, 1.18])
def test_the_baseline_s_trial_teaches_a_common_factor(factor):
    candidates = problem().candidates
    usual, best = default_baseline(candidates), candidates.fastest(candidates.fits)
    result = as_predicted(TrialSpec(usual, "baseline"), speed=factor**2, memory=factor)
    draws = Learner(candidates).beliefs({candidates.table.find(usual): result}).draw(np.array([best]), DRAWS)
    assert np.median(draws.memory) == pytest.approx(factor * candidates.memory[best], rel=0.05)
    assert np.exp(np.median(draws.log_speed)) == pytest.approx(factor**2 * candidates.speed[best], rel=0.1)


def test_a_baseline_outside_the_space_teaches_it_too():
    outside = Config(tensor_model_parallel_size=8, micro_batch_size=2)
    of = problem(baseline=outside)
    assert of.candidates.table.find(outside) is None
    trials = run(lambda spec: as_predicted(spec, memory=1.5), of, trials=3, confirming=False).trials
    assert [trial.result.ok for trial in trials] == [True] * 3


def test_running_out_of_host_memory_rules_out_more_offload():
    space = Space(
        "s",
        {"tensor_model_parallel_size": (4,), "micro_batch_size": (16,), "cpu_offloading_num_layers": "auto"},
    )

    def answer(spec):
        offloads = spec.config.cpu_offloading_num_layers
        return failed("host_out_of_memory") if offloads > 40 else as_predicted(spec)

    trials = run(answer, problem(space), confirming=False).trials
    too_much = [trial.config.cpu_offloading_num_layers for trial in trials if trial.result.failure]
    assert too_much
    assert too_much == sorted(too_much, reverse=True)


def test_the_front_reaches_from_the_leanest_to_the_fastest():
    of = problem()
    front = run(as_predicted, of, trials=12, confirming=False).front
    assert len(front) >= 3
    assert front[0].result.memory < 1.15 * of.candidates.memory.min()


def test_hopeless_configs_cost_no_trial():
    study = run(as_predicted, problem(budget_gib=10))
    assert study.trials == ()
    assert "over the budget" in study.recommendation.advice[0]


def test_only_a_config_that_something_leaner_beats_may_end_early():
    specs = []
    run(lambda spec: specs.append(spec) or as_predicted(spec), confirming=False)
    leanest = min(specs, key=lambda spec: as_predicted(spec).memory)
    assert leanest.give_up_above_s is None
    assert any(spec.give_up_above_s for spec in specs)


@pytest.mark.parametrize("name", OPTUNA_SAMPLERS)
def test_stock_samplers_try_each_legal_config_once(name):
    of = problem(SPACE.fix({"tensor_model_parallel_size": 8, "recompute_granularity": None}))
    study = run(as_predicted, of, trials=100, sampler=OptunaSampler(of.candidates, name, 0), confirming=False)
    assert sorted(of.candidates.table.find(trial.config) for trial in study.trials) == list(
        range(len(of.candidates.table))
    )
    assert study.recommendation.stopped_because == "every config has been tried"


def test_trials_side_by_side_are_distinct():
    all_started, count = threading.Barrier(3, timeout=60), itertools.count()

    def answer(spec):
        if next(count) < 3:
            all_started.wait()
        return as_predicted(spec)

    study = run(answer, trials=8, slots=3, confirming=False)
    assert len({trial.config for trial in study.trials}) == len(study.trials) >= 3


def test_the_same_error_three_times_stops_the_study_and_is_not_called_a_lack_of_memory():
    """DeepSpeed#4759"""
    study = run(lambda spec: failed("crash", "ImportError: no"))
    assert len(study.trials) == 3
    assert (study.recommendation.winner, study.recommendation.advice) == (None, ())


def test_one_config_s_crash_does_not_end_the_study():
    study = run(lambda spec: failed("crash") if spec.role == "baseline" else as_predicted(spec))
    assert study.recommendation.winner
    assert study.recommendation.gain is None


def test_a_knob_value_that_crashes_is_not_tried_over_and_over():
    def answer(spec):
        return failed("crash") if spec.config.recompute_granularity else as_predicted(spec)

    study = run(answer, confirming=False)
    assert 1 <= sum(not trial.result.ok for trial in study.trials) <= 3


def test_the_posterior_learns_a_trend_despite_an_outlier_and_respects_a_bound():
    random = np.random.default_rng(0)
    features, rows = random.normal(size=(30, 3)), np.arange(30)
    prior = Prior([Features(features, Spread(0.1))], [Groups(rows, Spread(0.004, 0.5, 0.05))])
    truth = features @ [0.1, -0.1, 0.05]
    measured = [Measured(row, truth[row] - (row == 3), 0.005) for row in range(15)]
    draws = posterior(prior, measured, random).at(rows, DRAWS, random)
    assert abs(draws.mean(1) - truth)[15:].max() < 0.02
    assert draws[3].mean() == pytest.approx(truth[3] - 1, abs=0.02)
    above = posterior(prior, [], random, [0], lambda values: np.where(values[0] > 0.02, 0, -50.0))
    assert above.at(rows[:1], DRAWS, random).min() > 0.0199
