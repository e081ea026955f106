"""`autotune plan` and the advice when nothing fits, both held to what a study then finds."""

import json
import os
import pty
import random
import re
import subprocess
import sys

import pytest
from scripted import as_predicted, failed, run

import autotune
from autotune.cli import main
from autotune.knobs.config import Config
from autotune.options import Options
from autotune.request import resolve
from autotune.search.problem import prepare
from autotune.study.nothing_fits import advise
from autotune.units import parse_count

SMALL = {"model": "esm2-650m", "global_batch_size": 64, "gpu_type": "h100"}
ARGUMENTS = (
    "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --bf16 "
    "--max-position-embeddings 1024 --micro-batch-size 8 --global-batch-size 64 "
    "--tokenizer-type NullTokenizer --vocab-size 1000"
)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        return end.value.code, *capsys.readouterr()

    return call


def problem_of(**flags):
    return prepare(resolve(Options(backend="predict", **flags)))


def study_fits(**flags):
    try:
        return problem_of(**flags).candidates.fits.any()
    except autotune.InputError:
        return False


@pytest.mark.parametrize("seed", range(4))
def test_the_fewest_gpus_fit_and_the_next_smaller_count_does_not(seed):
    choice = random.Random(seed).choice
    flags = {
        "model": choice(["esm2-3b", "esm2-15b", "llama3-8b"]),
        "gpu_type": choice(["a100-40gb", "h100", "gh200"]),
        "memory_budget": choice(["12GiB", "17GiB", "20%"]),
        "global_batch_size": choice([None, 48, 64]),
        "fix": choice([{}, {"pipeline_model_parallel_size": 1}, {"optimizer_cpu_offload": False}]),
    }
    (fewest,) = autotune.plan(gpus=16, **flags)["fewest_gpus"].values()
    node = 4 if flags["gpu_type"] == "gh200" else 8
    assert study_fits(gpus=fewest, **flags)
    assert not study_fits(gpus=fewest - (node if fewest > node else 1), **flags)


def test_a_plan_gives_days_and_cost_and_marks_the_cheapest_in_time(command, tmp_path):
    job = ["--model", "esm2-650m", "--global-batch-size", 64, "--gpu-type", "a100", "--gpu-type", "h100"]
    asked = ["--gpus", 2, "--gpus", 8, "--gpus", 12, "--tokens", "100B", "--price", 2, "--price", "a100=0.5"]
    plan = json.loads(command("plan", *job, *asked, "--deadline", "10d", "--json")[1])
    assert plan["fewest_gpus"] == {"a100-80gb": 1, "h100-80gb": 1}
    assert [(out["gpus"], "fill nodes" in out["reason"]) for out in plan["left_out"]] == [(12, True)] * 2
    for option in plan["options"]:
        seconds = 100e9 / option["tokens_per_s_per_gpu"] / option["gpus"]
        price = 0.5 if option["gpu_type"] == "a100-80gb" else 2
        assert option["days"] == pytest.approx(seconds / 86400)
        assert option["cost"] == pytest.approx(seconds / 3600 * option["gpus"] * price)
    (marked,) = [option for option in plan["options"] if option["cheapest_in_time"]]
    assert marked["cost"] == min(option["cost"] for option in plan["options"] if option["days"] <= 10)
    assert marked["cost"] > min(option["cost"] for option in plan["options"])
    assert (
        "None meets the deadline" in command("plan", *job[:6], *asked[:2], *asked[6:8], "--deadline", "1h")[1]
    )
    assert not list(tmp_path.iterdir())


def test_an_option_is_what_predict_and_a_study_say_of_it(tmp_path):
    (option,) = autotune.plan(gpus=4, memory_budget="12GiB", **SMALL)["options"]
    alone = autotune.predict(gpus=4, memory_budget="12GiB", fix=option["config"], **SMALL)
    best = autotune.tune(gpus=4, memory_budget="12GiB", backend="predict", out=tmp_path, **SMALL)
    assert alone["fits"]
    assert alone["error_band"]["step_time_s"] == pytest.approx(option["error_band"]["step_time_s"])
    assert alone["mfu"] == pytest.approx(option["mfu"])
    assert option["tokens_per_s_per_gpu"] == pytest.approx(best.result.speed)
    assert Config.parse(option["config"]) == best.config
    assert f"<dt>MFU</dt><dd>{best.job.mfu(best.result.speed):.1%}" in (tmp_path / "report.html").read_text()


def test_a_user_s_run_is_planned_and_tuned_where_its_own_config_is_not_legal(command, tmp_path):
    (tmp_path / "run.txt").write_text(ARGUMENTS)
    status, said, _ = command("plan", "--from", "run.txt", "--gpus", 32)
    assert (status, bool(re.search(r"\n +32 +64 ", said))) == (0, True)
    status, said, _ = command("--from", "run.txt", "--gpus", 32, "--backend", "predict", "--dry-run")
    assert (status, "cannot be the baseline here" in said) == (0, True)


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "autotune", "plan", "--model", "gpt2", "--gpus", "1", "--json"]
    done = subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    assert b"%" in os.read(ours, 2**16)
    os.close(ours)
    assert json.loads(done.stdout)["options"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--price", "2"], "--tokens"),
        (["--tokens", "lots"], "not a count"),
        (["--tokens", "1,5T"], "not a count"),
        (["--tokens", "1T", "--price", "nan"], "GPU-hour"),
        (["--tokens", "1T", "--price", "b200=3"], "not in the plan"),
        (["--tokens", "1T", "--price", "2", "--price", "3"], "Two prices"),
        (["--tokens", "1T", "--deadline", "30"], "not a duration"),
        (["--gpus", "0"], "--gpus must be"),
        (["--gpus", "1", "--space", "nowhere"], "search space"),
        (["--gpu-type", "h100", "--gpu-type", "a100", "--precision", "fp8"], "needs a GPU from Ada"),
    ],
)
def test_bad_input_exits_2(command, arguments, complaint):
    status, _, error = command("plan", "--model", "gpt2", *arguments)
    assert (status, complaint in error) == (2, True), error


def test_counts_are_read_as_people_write_them():
    assert [parse_count(text) for text in ("1T", "1.5e12", "300 b", "2,000,000")] == [1e12, 1.5e12, 3e11, 2e6]


def followed(flags, sentence):
    """The flags after doing what a piece of advice says."""
    changed, (wanted, _, dropped) = dict(flags), sentence.partition(" without ")
    for name, value in re.findall(r"--([a-z-]+) ([\w=-]+)", wanted):
        if name == "fix":
            changed["fix"] = [*flags.get("fix", ()), value]
        else:
            changed[name.replace("-", "_")] = int(value) if value.isdigit() else value
    if "=" in dropped:
        changed["fix"] = [fix for fix in flags["fix"] if fix not in dropped]
        return changed
    return {name: value for name, value in changed.items() if f"--{name.replace('_', '-')}" not in dropped}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"model": "esm2-15b", "gpus": 1, "gpu_type": "a100-40gb"}, ["--gpus", "--gpu-type"]),
        (
            {"model": "llama3-8b", "gpus": 2, "fix": ["micro_batch_size=16"], "host_memory_budget": "20GiB"},
            ["without --fix micro_batch_size=16", "--gpus"],
        ),
        (
            {"model": "gpt2", "gpus": 1, "global_batch_size": 4, "memory_budget": "200MiB"},
            ["with --memory-budget", "No number", "without --memory-budget"],
        ),
        ({"model": "llama3-8b", "gpus": 2, "seq_length": 2**19, "global_batch_size": 2}, ["--seq-length"]),
        ({"model": "gpt2", "gpus": 1, "host_memory_budget": "1GiB"}, ["with --host-memory-budget"]),
    ],
)
def test_every_piece_of_advice_works(flags, expected):
    advice = list(advise(problem_of(**flags), []))
    assert all(any(part in sentence for sentence in advice) for part in expected), advice
    for sentence in advice:
        if sentence.startswith(("It is predicted to fit", "It would fit")):
            assert study_fits(**followed(flags, sentence)), sentence


def test_advice_after_trials_allows_for_what_they_measured():
    flags = {"model": "esm2-15b", "gpus": 8, "global_batch_size": 256, "host_memory_budget": "40GiB"}
    of = problem_of(**flags, gpu_type="h100", memory_budget="40GiB", space="fp32-gradients")
    points = run(lambda spec: as_predicted(spec, memory=1.7), of, trials=4, confirming=False).points
    assert any(point.result.ok for point in points)
    assert not any(of.setup.budget.admits(point.result) for point in points)
    gpus = int(re.search(r"--gpus (\d+)", " ".join(advise(of, points)))[1])
    assert study_fits(**flags | {"gpus": gpus}, memory_budget=f"{40 / 1.7}GiB")


def test_advice_exists_when_every_trial_ran_out_of_memory():
    of = problem_of(model="esm2-15b", gpus=8, global_batch_size=256, host_memory_budget="40GiB")
    points = run(lambda spec: failed("out_of_memory"), of, trials=6, confirming=False).points
    assert re.search(r"--gpus \d\d|more --trials", " ".join(advise(of, points)))
