import itertools

import pytest
from scripted import JOB, as_predicted, failed, problem, run

from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.records.best import Best
from autotune.records.protocol import RankReport, Step, TrialRequest
from autotune.records.result import Rehearsal
from autotune.report import wording
from autotune.space.space import Space
from autotune.study.measured import summarise
from autotune.study.trial_spec import TrialSpec, request_for
from autotune.trainers.export import export
from autotune.trials.step_time import fit_step_time

TP4 = Config(tensor_model_parallel_size=4)
BATCHES = Space("s", {"tensor_model_parallel_size": (4,), "micro_batch_size": (1, 2, 4)})


def at_speeds(speeds, jitter=0.0):
    """Speeds by micro batch. Successive repeats of a config are off by `jitter`, up and then down."""
    signs = {size: itertools.cycle((1, -1)) for size in speeds}

    def answer(spec):
        size = spec.config.micro_batch_size
        off = jitter * next(signs[size]) if spec.role == "repeat" else 0
        return as_predicted(spec).but(tokens_per_s_per_gpu=speeds[size] * (1 + off))

    return answer


def repeated(study):
    return [trial.config.micro_batch_size for trial in study.trials if trial.role == "repeat"]


@pytest.mark.parametrize(
    ("second", "noise", "order"),
    [
        (1150, 0.001, [4, 2, 1]),
        (1195, 0.001, [4, 2, 1]),
        (1175, 0.001, [4, 2, 1, 2, 4]),
        (1195, 0.01, [4, 2, 1, 2, 4]),
        (1150, 0.05, [4, 2, 1, 1, 2, 4]),
    ],
    ids=["well behind", "tied", "close", "a noisy tie", "all noisy"],
)
def test_finalists_are_repeated_until_their_order_is_clear(second, noise, order):
    answer = at_speeds({1: 1000, 2: second, 4: 1200})
    assert repeated(run(lambda spec: answer(spec).but(noise=noise), problem(BATCHES, baseline=TP4))) == order


def test_a_repeat_that_reverses_the_short_trials_order_is_run_again():
    short, whole = at_speeds({1: 1000, 2: 1150, 4: 1200}), at_speeds({1: 1000, 2: 1150, 4: 1100})
    study = run(
        lambda spec: (whole if spec.role == "repeat" else short)(spec), problem(BATCHES, baseline=TP4)
    )
    assert repeated(study) == [4, 2, 1, 2, 4]


def test_the_gain_is_stated():
    study = run(at_speeds({1: 1000, 2: 1150, 4: 1200}), problem(BATCHES, baseline=TP4))
    assert study.recommendation.winner.config.micro_batch_size == 4
    assert wording.comparison(study) == "20.0% faster than your baseline."


def test_the_gain_follows_from_the_stated_speeds_which_count_every_repeat():
    def answer(spec):
        speed = {1: 1000, 2: 1000, 4: 1240 if spec.fresh else 1160}[spec.config.micro_batch_size]
        return as_predicted(spec).but(tokens_per_s_per_gpu=speed, reused_processes=not spec.fresh, noise=0.1)

    study = run(answer, problem(BATCHES, baseline=TP4))
    assert study.recommendation.baseline.result.speed == 1000
    assert study.recommendation.winner.result.speed == (1240 + 1160) / 2
    assert wording.comparison(study) == "20.0% faster than your baseline."


def test_only_a_user_with_a_config_is_told_to_keep_it():
    assert wording.comparison(run(at_speeds(dict.fromkeys((1, 2, 4), 1000)), problem(BATCHES))).startswith(
        "Nothing is"
    )


def test_of_those_tied_and_as_simple_the_leanest_wins():
    study = run(at_speeds({1: 1000, 2: 1170, 4: 1200}, jitter=0.02), problem(BATCHES, baseline=TP4))
    assert study.recommendation.winner.config.micro_batch_size == 2
    assert [finalist.tied for finalist in study.recommendation.finalists] == [True, True, False]
    assert study.recommendation.winner in study.front


def test_a_gain_within_noise_is_no_gain():
    """Megatron-LM#827"""
    study = run(at_speeds({1: 1000, 2: 1010, 4: 1020}, jitter=0.02), problem(BATCHES, baseline=TP4))
    assert study.recommendation.winner.config == TP4
    assert wording.comparison(study).startswith("Keep what you have")


def test_repeats_overrule_a_lucky_short_trial():
    honest, lucky = at_speeds({1: 1000, 2: 1200, 4: 1100}), at_speeds({1: 1000, 2: 1200, 4: 1250})
    study = run(lambda o: (lucky if o.role == "search" else honest)(o), problem(BATCHES, baseline=TP4))
    assert study.recommendation.winner.config.micro_batch_size == 2


@pytest.mark.parametrize(
    ("role", "spoil"),
    [
        ("check", lambda result: result.but(losses=(3.5, 3.4, 3.3))),
        ("check", lambda result: result.but(grad_norms=(8.0, 6.0, 4.0))),
        ("check", lambda result: failed("bad_numerics")),
        (
            "check",
            lambda r: r.but(rehearsals=(Rehearsal(name="checkpoint load", error="CUDA out of memory"),)),
        ),
        ("repeat", lambda result: failed("out_of_memory")),
    ],
    ids=["loss", "gradient norm", "skipped updates", "Megatron-LM#1509", "only at the real batch"],
)
def test_a_leader_that_fails_later_is_disqualified_loudly_and_the_next_is_checked(role, spoil):
    healthy = at_speeds({1: 1000, 2: 1150, 4: 1200})

    def answer(spec):
        return (
            spoil(healthy(spec)) if (spec.role, spec.config.micro_batch_size) == (role, 4) else healthy(spec)
        )

    study = run(answer, problem(BATCHES, baseline=TP4))
    winner = study.recommendation.winner.config
    assert winner.micro_batch_size == 2
    assert study.recommendation.warnings[0].startswith("DISQUALIFIED: `tp4 mbs4`")
    assert [check.status for check in study.recommendation.checks if check.config == winner] == ["passed"] * 4
    assert all(point.config.micro_batch_size != 4 for point in study.front)


def test_the_checks_stop_when_every_finalist_fails_them():
    study = run(lambda spec: failed("bad_numerics") if spec.role == "check" else as_predicted(spec))
    assert len({trial.subject for trial in study.trials if trial.subject}) == 4
    assert any("checks stopped" in warning for warning in study.recommendation.warnings)
    assert (study.recommendation.winner, study.recommendation.advice) == (None, ())


def test_a_comparison_that_could_not_have_failed_is_not_called_passed():
    study = run(lambda spec: as_predicted(spec).but(losses=(3.5, 3.5, 3.49), grad_norms=(4, 4, 4)), trials=1)
    assert "loss and gradient norm" in wording.not_tried(study)


def test_a_failed_rehearsal_follows_the_config_into_every_export():
    broken = (Rehearsal(name="evaluation", error="The loss is nan."),)
    study = run(lambda spec: as_predicted(spec).but(rehearsals=broken), trials=1)
    assert "failed its evaluation. The loss is nan." in export(Best.of_winner(study), "bridge").text


def test_half_finished_repeats_are_not_compared_with_short_trials():
    short, whole = at_speeds({1: 1000, 2: 970, 4: 960}), at_speeds({1: 850, 2: 825, 4: 816})

    def answer(spec):
        if spec.role != "repeat":
            return short(spec)
        return whole(spec) if spec.config == TP4 else failed("interrupted")

    study = run(answer, problem(BATCHES, baseline=TP4))
    assert (study.recommendation.winner.config, study.recommendation.finalists) == (TP4, ())


@pytest.mark.parametrize(("repeat_speed", "overtaken"), [(1200, False), (700, True)])
def test_a_config_that_only_seems_to_beat_the_winner_is_explained(repeat_speed, overtaken):
    """The machine slows down after the search, so a config that ran only before then looks best."""
    short, repeated = at_speeds({1: 900, 2: 1150, 4: 1200}), at_speeds(dict.fromkeys((2, 4), repeat_speed))

    def answer(spec):
        return (repeated if spec.role == "repeat" else short)(spec).but(extrapolated=False)

    study = run(answer, problem(BATCHES, baseline=TP4.but(micro_batch_size=2)))
    assert study.recommendation.winner.config.micro_batch_size == 2
    assert (TP4 not in [point.config for point in study.front]) == overtaken
    assert any(f"`{TP4}` looks faster" in warning for warning in study.recommendation.warnings) == overtaken


def test_extrapolations_that_the_repeats_show_to_be_high_are_lowered():
    def answer(spec):
        return (
            as_predicted(spec, speed=0.85)
            if spec.role == "repeat"
            else as_predicted(spec).but(extrapolated=True)
        )

    study = run(answer)
    assert study.recommendation.runner_up.result.speed <= study.recommendation.winner.result.speed
    assert study.recommendation.runner_up in study.front


def test_a_winner_with_bf16_gradients_names_the_best_without_and_a_safer_choice():
    study = run(lambda spec: as_predicted(spec, speed=0.9 if spec.config.grad_reduce_in_fp32 else 1))
    recommendation = study.recommendation
    assert not recommendation.winner.config.grad_reduce_in_fp32
    assert any("bf16" in warning for warning in recommendation.warnings)
    assert recommendation.full_precision.config.grad_reduce_in_fp32
    assert recommendation.full_precision.result.evidence == "measured"
    assert recommendation.runner_up.result.memory < recommendation.winner.result.memory


def test_what_was_not_tried_is_listed():
    study = run(as_predicted, trials=1, confirming=False)
    assert {"repeats at the real global batch", "checkpoint save"} <= set(wording.not_tried(study))
    assert study.recommendation.runner_up is None  # no other config was measured


@pytest.mark.parametrize(
    ("config", "steady"),
    [
        (TP4, 2),
        (Config(pipeline_model_parallel_size=8), 9),
        (Config(pipeline_model_parallel_size=8, virtual_pipeline_model_parallel_size=2), 16),
    ],
)
def test_a_trial_is_short_but_reaches_the_steady_state_and_a_repeat_is_whole(config, steady):
    setup, whole = problem().setup, config.micro_batches(JOB)
    short = request_for(setup, TrialSpec(config, "search")).timed_steps
    assert steady == min(short) < max(short) < whole / 3
    assert not config.virtual_pipeline_model_parallel_size or max(short) % 8 == 0
    assert set(request_for(setup, TrialSpec(config, "repeat")).timed_steps) == {whole}


def test_a_check_and_its_plain_run_see_the_same_samples():
    setup, subject = problem().setup, TP4.but(micro_batch_size=4)
    own, plain = (
        request_for(setup, TrialSpec(config, "check", subject=subject)) for config in (subject, TP4)
    )
    assert [4 * count for count in own.timed_steps] == list(plain.timed_steps)
    assert request_for(setup.but(seed=7), TrialSpec(TP4, "check", subject=subject)) == plain
    assert (own.rehearse, plain.rehearse) == (True, False)


def reports(*steps):
    figures = {
        "peak_allocated_bytes": 2**30,
        "peak_host_bytes": 2**30,
        "effective_config": {},
        "pipeline_stage": 0,
    }
    return [
        RankReport(rank=rank, host="node", steps=steps, peak_device_bytes=(2 + rank) * 2**30, **figures)
        for rank in range(2)
    ]


def step(phase, count, seconds, **changes):
    return Step(phase=phase, micro_batches=count, seconds=seconds, loss=3, grad_norm=1, applied=True).but(
        **changes
    )


REQUEST = TrialRequest(job=JOB, config=TP4, software=Software(), warmup_steps=(2,), timed_steps=(2, 6))


def test_extrapolation_keeps_the_per_step_cost_apart_and_discards_warm_up():
    """Megatron-LM#60"""
    result = summarise(REQUEST, reports(step("warmup", 2, 99), step("timed", 2, 4), step("timed", 6, 6)))
    assert (result.per_step_s, result.per_micro_batch_s, result.extrapolated) == (3, 0.5, True)
    assert result.step_time_s == 3 + 0.5 * TP4.micro_batches(JOB)
    assert (result.peak_memory_gib, result.host_memory_gib) == (3, 2)


def test_jitter_cannot_extrapolate_to_a_negative_cost():
    assert fit_step_time([(2, 5.0), (6, 4.8)], 60) == pytest.approx((48, 0, 0.8))
    assert fit_step_time([(2, 1.0), (6, 6.0)], 60) == pytest.approx((60, 0, 1))


@pytest.mark.parametrize("change", [{"applied": False}, {"loss": float("nan")}, {"grad_norm": float("inf")}])
def test_bad_numerics_leave_no_figures_to_win_with(change):
    result = summarise(REQUEST, reports(step("timed", 2, 4), step("timed", 6, 6, **change)))
    assert (result.failure.cause, result.tokens_per_s_per_gpu) == ("bad_numerics", None)


def test_a_baseline_to_keep_is_the_winner_even_where_a_leaner_config_ties():
    own = TP4.but(micro_batch_size=4)
    recommendation = run(
        at_speeds({1: 1004, 2: 1000, 4: 1000}), problem(BATCHES, baseline=own)
    ).recommendation
    assert (recommendation.keep_baseline, recommendation.winner.config) == (True, own)
