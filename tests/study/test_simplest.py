from dataclasses import replace

import numpy as np
import pytest
from scripted import JOB, as_predicted, problem, run

from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.options import Options
from autotune.predictor.predict import predict_config
from autotune.records.result import Budget
from autotune.search.baseline import default_baseline
from autotune.search.sampler import CandidateSampler, Proposal
from autotune.search.simplest import predicted_winner
from autotune.space.candidates import Candidates
from autotune.space.simplifying import ByLimit, Simplifier
from autotune.space.space import Space, load_space
from autotune.study.plan import plan_study
from autotune.study.run import sampler_for

SLOW = Config(
    tensor_model_parallel_size=8,
    recompute_granularity="full",
    recompute_method="uniform",
    recompute_num_layers=1,
)
PLAIN = Config(tensor_model_parallel_size=8, micro_batch_size=4)
OFFLOADED = PLAIN.but(
    use_precision_aware_optimizer=True, optimizer_cpu_offload=True, overlap_cpu_optimizer_d2h_h2d=True
)
DEFAULT = load_space("default")


def predicted(config):
    return predict_config(JOB, config, Software()).result()


def walked(start, baseline, least_gib=72.0, below_gib=73.0, **settings):
    """The configs that the walk ends at, by the least memory limit of each."""
    table, goal = (ConfigTable.of(JOB, Software(), [config]) for config in (start, baseline))
    simplifier = Simplifier(
        space=DEFAULT,
        rules={},
        hurdle=lambda table: np.ones(len(table)),
        allowed=lambda table: np.ones(len(table), bool),
        **settings,
    )
    starts = ByLimit(np.array([least_gib]), Candidates.predict(table, Budget(memory_gib=least_gib)))
    limits, found = simplifier.simplify(starts, goal, below_gib)
    return {limit: found.table.config(row) for row, limit in enumerate(limits)}


def test_offload_is_dropped_with_its_companions_wherever_it_is_not_needed_to_fit():
    found = walked(OFFLOADED, SLOW, least_gib=predicted(OFFLOADED).memory)
    assert found[predicted(OFFLOADED).memory].optimizer_cpu_offload
    assert found[max(found)] == PLAIN
    assert max(found) == pytest.approx(predicted(PLAIN).memory)
    assert all(predicted(config).memory <= limit * (1 + 1e-9) for limit, config in found.items())


def test_small_drops_do_not_add_up_beyond_the_bound():
    start = PLAIN.but(sequence_parallel=True, tp_comm_overlap=True)
    loss = 1 - predicted(SLOW).speed / predicted(start).speed
    assert walked(start, SLOW, least_gain=1, most_conceded=1.01 * loss) == {72: SLOW}
    (bounded,) = walked(start, SLOW, least_gain=1, most_conceded=0.9 * loss).values()
    assert bounded != start and predicted(bounded).speed >= (1 - 0.9 * loss) * predicted(start).speed


@pytest.mark.parametrize(
    ("gain", "own", "wins"), [(0.025, False, False), (0.035, False, True), (0.025, True, True)]
)
def test_an_unvalidated_feature_must_gain_three_percent_unless_the_user_runs_it(gain, own, wins):
    space = Space("s", {"tensor_model_parallel_size": (8,), "micro_batch_size": (4,)})
    of = problem(space, baseline=OFFLOADED if own else PLAIN)
    # These speeds are far above every prediction, so the walk back drops nothing.
    both = of.candidates.including([OFFLOADED])
    both = replace(both, speed=np.array([1e6, 1e6 * (1 + gain)]))
    assert predicted_winner(of.request, both).table.config(0) == (OFFLOADED if wins else PLAIN)


class Only(CandidateSampler):
    def choose(self, results, pending, untried):
        return Proposal(int(untried[0]))


@pytest.mark.parametrize(
    ("speed", "winner"), [(0.995, PLAIN), (0.9, OFFLOADED)], ids=["it ties", "it is slower"]
)
def test_the_simplified_config_is_run_and_wins_only_if_it_ties(speed, winner):
    def answer(spec):
        offloads = spec.config.optimizer_cpu_offload
        share = 0.5 if spec.config == SLOW else 1 if offloads else speed
        return as_predicted(spec).but(tokens_per_s_per_gpu=1000 * share)

    table = ConfigTable.of(JOB, Software(), [OFFLOADED])
    of = problem(baseline=SLOW)
    of = replace(of, candidates=Candidates.predict(table, of.setup.budget), in_space=lambda config: True)
    study = run(answer, of, sampler=Only(of.candidates))
    assert [trial.config for trial in study.trials if trial.searched] == [SLOW, OFFLOADED, PLAIN]
    assert study.recommendation.winner.config == winner
    assert study.recommendation.winner.result.evidence == "measured"
    assert OFFLOADED in study.front_numbers  # the lean point stays
    assert [choice.config for choice in study.by_budget][-1] == winner


def test_the_obvious_config_follows_the_baseline():
    of = problem(baseline=SLOW)
    obvious = predicted_winner(of.request, of.candidates.with_margin()).table.config(0)
    of = replace(of, in_space=lambda config: True)
    study = run(as_predicted, of, trials=2, confirming=False, sampler=sampler_for(of, []))
    assert [trial.config for trial in study.trials] == [SLOW, obvious]


def test_one_pass_over_all_budgets_agrees_with_a_walk_under_each(tmp_path):
    of = plan_study(Options("esm2-3b", 4, backend="predict", out=tmp_path))
    for gib in np.random.default_rng(0).uniform(of.for_any_budget.least_memory, 79, 6):
        within = replace(of.for_any_budget, budget=Budget(memory_gib=gib)).with_margin()
        swept = [config for least, config in of.predicted_winners if least <= gib][-1]
        assert predicted_winner(of.request, within).table.config(0) == swept


def test_the_default_baseline_passes_over_a_usual_config_that_is_far_behind():
    candidates = problem().candidates
    usual = default_baseline(candidates)
    row = candidates.table.find(usual)
    slowed = replace(
        candidates, speed=np.where(np.arange(len(candidates.speed)) == row, 0.7, 1) * candidates.speed
    )
    other = slowed.table.find(default_baseline(slowed))
    assert other != row and slowed.speed[other] >= 0.85 * slowed.speed[slowed.fits].max()


def test_a_stored_search_keeps_the_default_baseline_that_it_measured():
    first = run(as_predicted, trials=1, confirming=False).trials[0]
    stored = first.but(config=PLAIN)
    assert replace(problem(), earlier=(stored,)).baseline([stored]) == PLAIN != first.config
    assert replace(problem(budget_gib=71.0), earlier=(stored,)).baseline([stored]) != PLAIN
