"""When lower precision may win, and the check of 16-bit gradients at the real number of micro batches."""

import pytest
from scripted import as_predicted, problem, run
from support import tiny_job
from trial_runs import run_trials

from autotune.job.software import plain_torch
from autotune.knobs.config import Config
from autotune.options import Options
from autotune.records.best import Best
from autotune.records.result import Budget
from autotune.records.study import Setup, Trial
from autotune.space.precision import BF16_DEPTH
from autotune.space.space import Space
from autotune.study.checks import NUMERICS, REAL_DEPTH, check_results, pending_checks
from autotune.study.measured import summarise
from autotune.study.plan import plan_study
from autotune.study.run import run_study
from autotune.study.trial_spec import request_for

TWINS = Space(
    "twins", {"tensor_model_parallel_size": (8,), "micro_batch_size": (8,), "grad_reduce_in_fp32": "auto"}
)
ARGUMENTS = """--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048
--vocab-size 32000 --max-position-embeddings 2048 --micro-batch-size 1 --global-batch-size 1024 --bf16 """


def bf16_is(faster, norm_at_real_depth=1.0):
    def answer(spec):
        result = as_predicted(spec).but(tokens_per_s_per_gpu=1000)
        if spec.config.grad_reduce_in_fp32:
            return result
        norms = (4.0 * norm_at_real_depth,) if spec.whole_batch else result.grad_norms
        return result.but(tokens_per_s_per_gpu=1000 * faster, grad_norms=norms)

    return answer


@pytest.mark.parametrize(("faster", "wins"), [(1.0, False), (1.018, False), (1.03, True)])
def test_lower_precision_must_gain_two_percent(faster, wins):
    recommendation = run(bf16_is(faster), problem(TWINS)).recommendation
    assert recommendation.winner.config.lowers_precision == wins
    assert any("1.8% faster, which is too little" in w for w in recommendation.warnings) == (faster == 1.018)


def test_it_needs_no_gain_where_nothing_else_fits():
    lean, large = sorted(problem(TWINS).candidates.memory)
    study = run(bf16_is(0.9), problem(TWINS, budget_gib=(lean + large) / 2))
    assert study.recommendation.winner.config.lowers_precision


def test_a_leader_at_lower_precision_meets_its_twin_though_the_search_never_tried_it():
    bf16 = Config(tensor_model_parallel_size=8, micro_batch_size=8, grad_reduce_in_fp32=False)
    study = run(bf16_is(1.01), problem(TWINS, baseline=bf16), trials=1)
    assert study.recommendation.winner.config == bf16.but(grad_reduce_in_fp32=True)


def test_a_gradient_that_falls_short_at_the_real_batch_disqualifies():
    recommendation = run(bf16_is(1.1, norm_at_real_depth=0.97), problem(TWINS)).recommendation
    assert not recommendation.winner.config.lowers_precision
    assert "32 micro batches added up in bf16" in recommendation.warnings[0]


def test_the_user_s_own_choice_holds_with_the_failed_check_in_its_export():
    of = problem(TWINS)
    of = type(of)(**vars(of) | {"setup": of.setup.but(lowered_by_user=("grad_reduce_in_fp32",))})
    best = Best.of_winner(run(bf16_is(1.015, norm_at_real_depth=0.97), of))
    assert best.config.lowers_precision
    assert f"failed its {REAL_DEPTH}" in best.warnings[0]


def predicted(tmp_path, *model, **options):
    return run_study(plan_study(Options(*model, backend="predict", out=tmp_path / "study", **options)))


def test_no_predicted_point_of_the_flagship_adds_deep_into_bf16(tmp_path):
    study = predicted(tmp_path, "esm2-15b", 8)
    lowering = [point.config for point in study.points if point.config.lowers_precision]
    assert all(config.micro_batches(study.setup.job) <= BF16_DEPTH for config in lowering)
    assert not study.recommendation.winner.config.lowers_precision


def test_fix_holds_at_any_depth_with_a_warning(tmp_path):
    study = predicted(tmp_path, "esm2-650m", 1, fix=["grad_reduce_in_fp32=false", "micro_batch_size=4"])
    depth = study.recommendation.winner.config.micro_batches(study.setup.job)
    assert any(f"adds {depth} micro batches" in warning for warning in study.recommendation.warnings)


@pytest.mark.parametrize(
    ("flag", "deepest"),
    [("", BF16_DEPTH), ("--accumulate-allreduce-grads-in-fp32", 0), ("--grad-reduce-in-bf16", 128)],
)
def test_the_user_s_arguments_decide_how_far_bf16_is_searched(tmp_path, flag, deepest):
    (tmp_path / "run.txt").write_text(ARGUMENTS + flag)
    options = Options(gpus=8, from_file=tmp_path / "run.txt", backend="predict", out=tmp_path / "study")
    table = plan_study(options).candidates.table
    assert table.micro_batches[~table.full_precision].max(initial=0) == deepest


@pytest.fixture(scope="module")
def real_checks(tmp_path_factory):
    """Runs the checks of a config with bf16 gradients on a CPU rank, for each number of micro batches."""
    subject, cases = Config(micro_batch_size=8, grad_reduce_in_fp32=False), {}
    for depth in (16, 384):
        job = tiny_job(gpus=1, global_batch_size=8 * depth, num_layers=1)
        setup = Setup(job=job, backend="cpu", software=plain_torch("cpu"), budget=Budget(memory_gib=1))
        cases[depth] = setup, {f"{depth}-{n}": s for n, s in enumerate(pending_checks(setup, [], subject))}
    requests = {
        name: request_for(setup, spec).but(rehearse=False, measure_memory=False)
        for setup, specs in cases.values()
        for name, spec in specs.items()
    }
    reports = run_trials(tmp_path_factory.mktemp("depth"), requests)

    def trial(name, spec):
        result = summarise(requests[name], reports[name])
        parts = {"result": result, "predicted": result, "job": requests[name].job}
        return Trial(number=0, role="check", config=spec.config, subject=subject, **parts)

    return {
        depth: check_results(setup, [trial(*named) for named in specs.items()], subject)
        for depth, (setup, specs) in cases.items()
    }


@pytest.mark.slow
def test_deep_accumulation_passes_the_short_check_and_is_caught_at_the_real_batch(real_checks):
    checks, failure = real_checks[384]
    statuses = {check.name: check.status for check in checks}
    assert (statuses[NUMERICS], statuses[REAL_DEPTH], failure.cause) == ("passed", "failed", "bad_numerics")


@pytest.mark.slow
def test_shallow_accumulation_passes_both(real_checks):
    checks, failure = real_checks[16]
    statuses = {check.name: check.status for check in checks}
    assert (statuses[NUMERICS], statuses[REAL_DEPTH], failure) == ("passed", "passed", None)
