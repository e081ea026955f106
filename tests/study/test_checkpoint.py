"""The checkpoint's rehearsal as the study sees it: its cost, skipping it, and whose fault a failure is."""

from dataclasses import replace

import pytest
from scripted import as_predicted, problem, run

from autotune.cli import briefing
from autotune.job.loading import make_job
from autotune.job.software import Software, plain_torch
from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.options import Options
from autotune.predictor.predict import load_peak_gib
from autotune.records.result import Rehearsal
from autotune.report.terminal import Terminal
from autotune.study.checkpoint import SKIPPED_BY_USER, checkpoint_s, why_no_checkpoint
from autotune.study.checks import pending_checks
from autotune.study.cost import predicted_cost_s
from autotune.study.plan import plan_study
from autotune.study.run import run_study
from autotune.trials.disk import DiskActivity

GPU_FULL = "OutOfMemoryError on rank 0: CUDA out of memory. Tried to allocate 2 GiB."


def planned(tmp_path, model="esm2-15b", gpus=8, **options):
    return plan_study(Options(model, gpus, backend="predict", out=tmp_path / "study", **options))


def rehearsing(*rehearsals):
    return lambda spec: as_predicted(spec).but(rehearsals=rehearsals)


def test_its_size_is_announced_and_its_time_counted_unless_it_is_skipped(tmp_path, capsys):
    plan, without = planned(tmp_path), planned(tmp_path, checkpoint=False)
    briefing.announce_cost(Terminal(), plan)
    assert "a checkpoint of 197." in " ".join(capsys.readouterr().out.split())
    saved_s = predicted_cost_s(plan)[1] - predicted_cost_s(without)[1]
    assert saved_s == pytest.approx(checkpoint_s(plan.setup.job))

    study = run(lambda spec: as_predicted(spec).but(startup_s=30.0), trials=1)
    learned = replace(plan, earlier=study.trials)
    launches = 2  # of the search, and of the winner
    assert sum(predicted_cost_s(plan)) - sum(predicted_cost_s(learned)) == pytest.approx(launches * (90 - 30))
    apart = [
        predicted_cost_s(replace(each, request=each.request.with_options(reuse_processes=False)))[0]
        for each in (plan, learned)
    ]
    assert apart[0] - apart[1] == pytest.approx(90 - 30)


def test_a_skipped_checkpoint_is_not_tried_and_a_later_command_makes_up_for_it():
    of = problem()
    of = replace(of, setup=of.setup.but(checkpoint=False))
    study = run(rehearsing(Rehearsal(name="checkpoint save", skipped=SKIPPED_BY_USER)), of, trials=1)
    save = next(check for check in study.recommendation.checks if check.name == "checkpoint save")
    assert (save.status, save.detail) == ("not tried", SKIPPED_BY_USER)
    (again,) = pending_checks(of.setup.but(checkpoint=True), study.trials, save.config)
    assert again.config == save.config


def test_a_host_too_small_for_the_copy_is_known_beforehand():
    config = Config(pipeline_model_parallel_size=8)
    assert "host memory" in why_no_checkpoint(problem(host_gib=256).setup, config)
    assert why_no_checkpoint(problem(host_gib=512).setup, config) is None


@pytest.mark.parametrize(
    ("error", "target", "wins"),
    [
        ("It did not finish. No progress for 11 min.", None, True),
        ("RuntimeError on rank 0: CUDA error: out of memory", None, True),
        (GPU_FULL, "bridge", True),
        (GPU_FULL, None, False),
    ],
    ids=["slow disk", "pinning", "Bridge loads in less", "the GPU"],
)
def test_only_the_gpu_s_memory_is_the_config_s_fault(error, target, wins):
    of = problem()
    of = replace(of, setup=of.setup.but(target=target))
    study = run(rehearsing(Rehearsal(name="checkpoint load", error=error)), of, trials=1)
    assert bool(study.recommendation.winner) == wins


def test_transformer_engine_s_adam_holds_its_moments_twice_in_a_load():
    job, config = make_job("llama2-13b", 4), Config(tensor_model_parallel_size=4)
    fused, plain = (
        load_peak_gib(ConfigTable.of(job, s, [config]))[0] for s in (Software(), plain_torch("cuda"))
    )
    assert (fused - plain) * 2**30 == pytest.approx(8 * job.model.parameters / 4, rel=0.01)


def test_a_job_that_could_train_but_never_resume_is_warned_of(tmp_path):
    fix = ["grad_reduce_in_fp32=false", "use_precision_aware_optimizer=false", "micro_batch_size=1"]
    study = run_study(planned(tmp_path, gpus=4, fix=fix, memory_budget="99%"))
    assert any("when it loads a checkpoint" in warning for warning in study.recommendation.warnings)


def test_a_page_cache_that_drains_is_progress_and_one_that_only_churns_is_not(tmp_path):
    def cached(mib):
        (tmp_path / "meminfo").write_text(
            f"Dirty:   {mib * 1024} kB\nWriteback:   64 kB\nWritebackTmp: 9 kB\n"
        )

    cached(900)
    disk, seen = DiskActivity(tmp_path / "checkpoint", proc=tmp_path), []
    for mib in (600, 300, 300, 700, 400, 0):
        cached(mib)
        seen.append(disk.advanced())
    assert seen == [True, True, False, False, False, True]
