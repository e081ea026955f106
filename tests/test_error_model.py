"""Calibration, projection and the search all learn a slow rate from the same model."""

import numpy as np
import pytest
from scripted import as_predicted, problem

from autotune.error_model import RateFit, Timing
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.predictor.predict import predict_config
from autotune.predictor.rates import RATES, step_time_s
from autotune.projection.project import project
from autotune.projection.proxy import proxy_of
from autotune.search.beliefs import Learner
from autotune.space.space import Space
from autotune.study.trial_spec import TrialSpec

LINKS = [rate.name for rate in RATES].index("links within a node")
SLOW_LINKS = np.where(np.arange(len(RATES)) == LINKS, 1.6, 1.0)


def timing(job, config):
    """Returns a run on a cluster whose links within a node are slow."""
    seconds = step_time_s(ConfigTable.of(job, Software(), [config]), SLOW_LINKS)[0]
    return Timing(job, config, Software(), float(seconds))


def test_runs_of_other_jobs_reveal_the_slow_rate_in_any_order():
    jobs = [make_job("llama3-8b", 8), make_job("esm2-3b", 8)]
    runs = [timing(job, Config(tensor_model_parallel_size=size)) for size in (1, 4, 8) for job in jobs]
    fit = RateFit(runs)
    assert fit.factors == pytest.approx(SLOW_LINKS, rel=0.12)
    assert fit.learned[LINKS] > 0.5
    assert abs(fit.errors_left_out()).max() < abs(fit.errors_before).max() / 3
    assert RateFit(runs[::-1]).errors == pytest.approx(fit.errors[::-1], abs=1e-4)


def test_a_projection_applies_its_proxy_s_factors_to_the_job():
    job, config = make_job("llama3-70b", 64), Config(tensor_model_parallel_size=8)
    setup = problem().setup.but(job=job, measure_on=8)
    proxy = proxy_of(setup, config)
    measured = predict_config(*proxy, Software()).result().but(step_time_s=timing(*proxy).step_time_s)
    true_s, predicted_s = timing(job, config).step_time_s, predict_config(job, config, Software()).step_time_s
    assert abs(project(setup, config, proxy, measured).step_time_s - true_s) < (true_s - predicted_s) / 3


def test_the_search_carries_a_slow_rate_to_a_size_that_it_has_not_tried():
    space = Space("s", {"tensor_model_parallel_size": (1, 2, 4, 8), "micro_batch_size": (1,)})
    candidates = problem(space).candidates
    table, results = candidates.table, {}
    true = table.job.tokens_per_s_per_gpu(step_time_s(table, SLOW_LINKS))
    (untried,) = np.flatnonzero(table.tp == 8)
    for row in np.flatnonzero(table.tp < 8):
        result = as_predicted(TrialSpec(table.config(row), "search"), memory=0.1)
        results[row] = result.but(tokens_per_s_per_gpu=true[row])
    learned = Learner(candidates).beliefs(results).speed.mean(np.array([untried]))[0]
    errors = np.log(true / candidates.speed)
    assert abs(learned - errors[untried]) < abs(errors[list(results)].mean() - errors[untried])
