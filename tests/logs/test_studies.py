"""A log corrects the prediction and the study that start from it."""

import json
import os
import re
from dataclasses import replace

import pytest
from logged_runs import dump, gpu_error, steps, write
from own_script import PATH, copy_project, needs_training
from support import autotune, in_process

from autotune import load_best, predict
from autotune.cluster.resources import Resources
from autotune.options import Options
from autotune.planning.sizing import Sizing
from autotune.predictor.predict import predict_config
from autotune.records.study import Trial
from autotune.request import resolve
from autotune.search.from_log import corrected
from autotune.storage.study_dir import load_study

SPACE = """
others: baseline
knobs:
  micro_batch_size: auto
  tensor_model_parallel_size: [1, 2]
  sequence_parallel: auto
  cross_entropy_loss_fusion: auto
  overlap_grad_reduce: auto
  recompute_granularity: [null, full]
  recompute_method: [block]
  recompute_num_layers: auto
  optimizer_cpu_offload: auto
"""


def study(log, status=0):
    (space := log.with_name("space.yaml")).write_text(SPACE)
    done = in_process("--from", log, "--backend=predict", "--space", space, "--out", log.with_name("study"))
    assert done.returncode == status, done.stdout + done.stderr
    return load_study(log.with_name("study")), done.stdout + done.stderr


def test_a_config_that_ran_out_of_memory_never_fits_and_keeps_the_formulas_figure(tmp_path):
    healthy = predict(from_file=write(tmp_path, dump()))
    dead = predict(from_file=(log := write(tmp_path, dump(), steps(4000), gpu_error(76, 0.5))))
    assert healthy["fits"] and not dead["fits"] and dead["headroom_gib"] < 0
    assert dead["peak_memory_gib"] == healthy["peak_memory_gib"]
    assert not predict(from_file=log, memory_budget="100%")["fits"]
    assert "Does not fit" in in_process("predict", "--from", log).stdout


def test_the_advice_on_other_gpu_counts_remembers_what_the_run_needed(tmp_path):
    log = write(tmp_path, dump(), steps(4000), gpu_error(76, 0.5))
    request = corrected(resolve(Options(from_file=log, backend="predict")), [])
    extra_gib = request.job.correction.extra_memory_gib
    assert Sizing(request).but(2 * request.job.gpus).request.job.correction.extra_memory_gib == extra_gib > 0


@pytest.mark.parametrize(
    ("error", "said", "unsaid"),
    [
        (gpu_error(64, 12), "The cause is fragmentation", "real need"),
        (gpu_error(76, 0.5), "real need", "expandable_segments"),
        (gpu_error(55, 0.5, others=21), "Other processes held 21.0 GiB", "expandable_segments"),
    ],
)
def test_the_cause_follows_from_the_errors_figures(tmp_path, error, said, unsaid):
    printed = in_process("predict", "--from", write(tmp_path, dump(), steps(4000), error)).stdout
    assert said in printed and unsaid not in printed


def test_the_errors_gpu_size_replaces_the_default(tmp_path):
    answer = predict(from_file=write(tmp_path, dump(), gpu_error(36, 1, capacity=39.39)))
    assert answer["job"]["gpu_type"] == "a100-40gb" and answer["memory_budget_gib"] < 39.39


def test_the_winner_is_one_change_that_frees_enough_and_a_faster_one_comes_second(tmp_path):
    found, said = study(write(tmp_path, dump(), steps(4000), gpu_error(76, 0.5)))
    winner, baseline, faster = (getattr(found.recommendation, n) for n in ("winner", "baseline", "faster"))
    assert baseline.result.memory == pytest.approx(80.5, abs=0.01)
    assert winner.result.memory <= found.setup.budget.memory_gib
    assert len(winner.config.changes(baseline.config)) == 1
    assert faster.result.speed > winner.result.speed and len(faster.config.changes(baseline.config)) > 1
    assert "smallest change that frees enough" in said and said.index("Winner:") < said.index("Faster (")
    assert in_process("export", tmp_path / "study", "--to=best", "--point=faster").returncode == 0


def test_fragmentation_puts_expandable_segments_in_the_answer(tmp_path):
    study(write(tmp_path, dump(), steps(4000), gpu_error(64, 12)))
    assert load_best(tmp_path / "study").env["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"


def test_after_the_host_ran_out_the_winner_offloads_less_or_there_is_none(tmp_path):
    killed = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."
    offload = {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True}
    found, _ = study(write(tmp_path, dump(**offload), steps(4000), killed))
    winner, baseline = found.recommendation.winner, found.recommendation.baseline
    assert winner.result.host_memory_gib <= 0.75 * baseline.result.host_memory_gib
    assert "no knob will help" in study(write(tmp_path, dump(), steps(4000), killed), status=3)[1]


@pytest.mark.parametrize("factor", [0.5, 2.0])
def test_the_studys_baseline_takes_the_logged_time_and_a_large_gap_is_named(tmp_path, factor):
    logged_s = round(factor * predict(from_file=write(tmp_path, dump()))["step_time_s"], 3)
    found, said = study(write(tmp_path, dump(), steps(1000 * logged_s)))
    baseline = found.recommendation.baseline.result
    assert baseline.step_time_s == pytest.approx(logged_s) == sum(baseline.time_s.values())
    assert f"2.0 times as {'slow' if factor > 1 else 'fast'} as predicted. The usual causes" in said


def test_a_longer_log_continues_the_same_study(tmp_path):
    study(write(tmp_path, dump(), steps(4000)))
    found, _ = study(write(tmp_path, dump(), steps(5000, count=20)))
    assert found.recommendation.baseline.result.step_time_s == pytest.approx(5)


def test_a_log_is_no_evidence_about_another_job(tmp_path):
    log = write(tmp_path, dump(), steps(4000), gpu_error(76, 0.5))
    done = in_process("predict", "--from", log, "--seq-length=1024", "--json")
    assert json.loads(done.stdout)["fits"] and "That run ran out of memory" in done.stderr


def test_a_log_of_padded_rows_is_no_evidence_about_packed_ones(tmp_path):
    log = write(tmp_path, dump(), steps(4000))
    assert resolve(Options(from_file=log, backend="predict")).log
    assert resolve(Options(from_file=log, backend="predict", packed=True)).log is None


def test_a_measured_study_lowers_its_budget_by_what_the_baselines_trial_missed(tmp_path):
    request = resolve(Options(from_file=write(tmp_path, dump(), gpu_error(76, 0.5)), backend="predict"))
    request = replace(request, resources=Resources(backend="cuda", gpu=request.job.gpu))
    result = predict_config(request.job, request.baseline, request.software).result().but(peak_memory_gib=70)
    trial = Trial(number=0, role="baseline", config=request.baseline, result=result, predicted=result)
    assert corrected(request, []).budget == request.budget
    missed = request.budget.memory_gib - corrected(request, [trial]).budget.memory_gib
    assert missed == pytest.approx(10.5, abs=0.01)


@pytest.mark.extended
@needs_training
def test_a_real_run_that_dies_at_a_limit_resumes_under_it_after_one_command(tmp_path):
    project, env = copy_project(tmp_path), os.environ | {"PATH": PATH}
    script = re.sub(r"    --recompute-.*\n", "", (project / "train.sh").read_text())
    (project / "train.sh").write_text(script.replace("--micro-batch-size 1", "--micro-batch-size 4"))

    def train(*limit, until):
        flags = ["--train-iters", "6", "--exit-interval", until, "--log-interval", "1"]
        return autotune(
            "simulate", *limit, "--", "bash", "train.sh", *flags, cwd=project, env=env, timeout=600
        )

    peak = int(re.findall(r"rank \d: ([\d,]+) bytes", train(until=2).stdout)[0].replace(",", ""))
    limit = ("--memory-limit", f"{0.8 * peak / 2**20:.3f}MiB")
    assert train(*limit, until=4).returncode != 0

    fix = autotune(
        "--from", "train.log", "--backend=predict", "--out=study", cwd=project, env=env, timeout=600
    )
    assert fix.returncode == 0 and "ran out of GPU memory" in fix.stdout, fix.stdout + fix.stderr
    script = (project / "train.sh").read_text()
    for sign, flag in re.findall(r"^([-+]) (--.*)$", fix.stdout, re.MULTILINE):
        old, new = (f"    {flag}\n", "") if sign == "-" else ("ARGS=(\n", f"ARGS=(\n    {flag}\n")
        script = script.replace(old, new)
    (project / "train.sh").write_text(script)

    resumed = train(*limit, until=4)
    assert resumed.returncode == 0, resumed.stdout[-3000:]
    assert re.findall(r"iteration +(\d+)/", resumed.stdout) == ["3", "4"]
