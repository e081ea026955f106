"""Whole studies, and the winner's checks, on real CPU ranks."""

import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from support import AUTOTUNE, TINY_ESM, autotune

from autotune.cluster.resources import Slot
from autotune.knobs.config import Config
from autotune.launch.runner import Outcome, TrialRunner
from autotune.options import Options
from autotune.records.best import load_best
from autotune.records.result import Failure
from autotune.storage.study_dir import load_study
from autotune.study.checks import NUMERICS, check_results, pending_checks
from autotune.study.measured import MeasuredExecutor
from autotune.study.plan import plan_study
from autotune.study.trial_spec import TrialSpec

pytestmark = pytest.mark.slow

# Breaks Megatron in every rank, from its first step on, as the public reports describe.
PLANT = """
import sys

def skip_updates():
    sys.modules["megatron.core.optimizer.distrib_optimizer"].DistributedOptimizer.step_with_ready_grads = (
        lambda self: True
    )

def stale_weights():
    # The optimizer moves on, and the model trains on the weights of the step before.
    optimizer = sys.modules["megatron.core.optimizer.optimizer"].MixedPrecisionOptimizer
    step = optimizer.step_with_ready_grads

    def late(self):
        publish = type(self)._copy_main_params_to_model_params
        publish(self)
        self._copy_main_params_to_model_params = lambda: None
        return step(self)

    optimizer.step_with_ready_grads = late

def watch(event, details, planted=[]):
    if event == "os.rename" and not planted and "megatron.core.optimizer.distrib_optimizer" in sys.modules:
        planted.append({fault}())

sys.addaudithook(watch)
"""
OVERLAPPED = Config(micro_batch_size=4, overlap_grad_reduce=True, overlap_param_gather=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.json"
    path.write_text(json.dumps(TINY_ESM))
    return path


@pytest.fixture(scope="module")
def checker(model, tmp_path_factory):
    """Runs a config's check trial, and judges it against one plain run that all tests share."""
    flags = {"gpus": 2, "backend": "cpu", "seq_length": 64, "global_batch_size": 16}
    study = plan_study(Options(model=str(model), out=tmp_path_factory.mktemp("checks"), **flags))
    executor = MeasuredExecutor(study, lambda number, progress: None)

    own, plain = pending_checks(study.setup, [], OVERLAPPED)
    assert plain == TrialSpec(Config(), "check", subject=OVERLAPPED)
    reference = executor.run(0, plain)
    return lambda: check_results(study.setup, [reference, executor.run(1, own)], OVERLAPPED)


def plant(fault, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(PLANT.replace("{fault}", fault))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_an_honest_change_of_micro_batch_passes_every_check(checker):
    """NeMo#8343"""
    checks, failure = checker()
    assert failure is None
    assert [check.status for check in checks] == ["passed"] * 4


def test_a_config_that_skips_its_updates_is_caught(checker, tmp_path, monkeypatch):
    """Megatron-LM#663"""
    plant("skip_updates", tmp_path, monkeypatch)
    _, failure = checker()
    assert (failure.cause, "skipped" in failure.message) == ("bad_numerics", True)


def test_a_config_that_trains_on_stale_weights_is_caught(checker, tmp_path, monkeypatch):
    """Megatron-LM#950, bionemo-framework#520"""
    plant("stale_weights", tmp_path, monkeypatch)
    checks, failure = checker()
    assert (checks[0].name, checks[0].status, failure.cause) == (NUMERICS, "failed", "bad_numerics")


def command(model, folder, *more):
    job = ["--model", model, "--gpus", 2, "--backend", "cpu", "--seq-length", 64, "--global-batch-size", 32]
    return [str(word) for word in (*job, "--out", folder, *more)]


def listening_addresses(driver):
    found = set()
    with suppress(psutil.Error):
        for process in psutil.Process(driver).children(recursive=True):
            found |= {one.laddr.ip for one in process.net_connections() if one.status == psutil.CONN_LISTEN}
    return found


def test_a_study_survives_ctrl_c_continues_and_then_has_nothing_left_to_do(model, tmp_path):
    (tmp_path / "space.yaml").write_text("knobs: {micro_batch_size: [1, 16]}")
    folder = tmp_path / "study"
    arguments = command(model, folder, "--space", tmp_path / "space.yaml", "--sampler", "random")
    env = os.environ | {"HF_TOKEN": "hf_not_for_the_folder"}

    listening = set()
    with subprocess.Popen([*AUTOTUNE, *arguments], stdout=subprocess.PIPE, text=True, env=env) as first:
        while not list(folder.glob("trials/0001/*.progress.json")) and first.poll() is None:
            listening |= listening_addresses(first.pid)
            time.sleep(0.2)
        first.send_signal(signal.SIGINT)
        said = first.stdout.read()
    assert (first.returncode, "interrupted by SIGINT" in said) == (0, True)
    assert listening == {"127.0.0.1"}
    assert load_best(folder).config == Config(micro_batch_size=16)
    assert "Not tried: repeats" in (folder / "best.yaml").read_text()

    second = autotune(*arguments, env=env)
    assert (second.returncode, second.stderr, "\x1b" in second.stdout) == (0, "", False)
    study = load_study(folder)
    baseline, interrupted, redone, *confirming = study.trials
    assert (baseline.role, interrupted.conclusive, redone.config) == ("baseline", False, interrupted.config)
    assert (redone.result.extrapolated, baseline.result.extrapolated) == (True, False)
    assert {trial.role for trial in confirming} == {"repeat", "check"}
    assert [check.status for check in study.recommendation.checks] == ["passed"] * 4
    result = load_best(folder).result
    assert (result.evidence, result.backend, result.extrapolated) == ("measured", "cpu", False)
    assert "say nothing about GPUs" in second.stdout.splitlines()[-1]
    assert not [path for path in folder.rglob("*") if path.is_file() and b"hf_not_for" in path.read_bytes()]

    assert autotune(*arguments).returncode == 0
    assert load_study(folder) == study


def test_the_time_budget_ends_a_running_trial(model, tmp_path):
    done = autotune(*command(model, tmp_path, "--time-budget", "1s"))
    assert (done.returncode, "time budget" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert [trial.result.failure.cause for trial in load_study(tmp_path).trials] == ["interrupted"]


def test_trials_with_tensor_overlap_take_turns_on_a_shared_node(model, tmp_path, monkeypatch):
    plan = plan_study(Options(model=str(model), gpus=2, backend="cpu", out=tmp_path))
    resources = replace(plan.request.resources, places=(Slot((), (0, 1)), Slot((), (2, 3))))
    executor = MeasuredExecutor(replace(plan, request=replace(plan.request, resources=resources)), print)

    def met(**knobs):
        """Says whether two such trials were running at once."""
        meeting = threading.Barrier(2, timeout=1)

        def run(*_, **__):
            with suppress(threading.BrokenBarrierError):
                meeting.wait()
            return Outcome((), Failure(cause="crash", message=""), 0)

        monkeypatch.setattr(TrialRunner, "run", run)
        spec = TrialSpec(Config(tensor_model_parallel_size=2, sequence_parallel=True, **knobs), "search")
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda number: executor.evaluate(number, spec), range(2)))
        return not meeting.broken

    assert (met(), met(tp_comm_overlap=True)) == (True, False)
