"""The command as a user runs it, on the predict backend."""

import csv
import subprocess
import sys

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage
from support import autotune

import autotune as package
from autotune.cli import main
from autotune.knobs.config import KNOBS, Config

SMALL = ["--model", "esm2-650m", "--gpus", "2", "--global-batch-size", "32", "--backend", "predict"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, which saves a start-up for each case."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        return end.value.code, "".join(capsys.readouterr())

    return call


def read(path):
    return yaml.safe_load(path.read_text())


@pytest.fixture(scope="module")
def flagship(tmp_path_factory):
    home = tmp_path_factory.mktemp("flagship")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("FORCE_COLOR", "1")
        done = autotune("--model", "esm2-15b", "--gpus", 8, cwd=home)
    (folder,) = home.iterdir()
    return done, folder


def test_without_a_gpu_the_flagship_is_predicted_and_says_so_first_and_last(flagship):
    done, _ = flagship
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (0, "")
    assert "predicted" in lines[0]
    assert "PREDICTED" in lines[-1]
    assert "\x1b" not in done.stdout


def test_best_yaml_keeps_the_contract(flagship):
    best = read(flagship[1] / "best.yaml")
    assert best["format"] == 1
    assert (best["job"]["model"]["name"], best["job"]["gpu_type"]) == ("esm2-15b", "h100-80gb")
    assert best["config"].keys() == KNOBS.keys()
    assert (best["result"]["evidence"], best["result"]["backend"]) == ("predicted", "predict")
    assert best["result"]["peak_memory_gib"] <= best["result"]["memory_budget_gib"] < 72


def test_the_winner_is_the_fastest_point_of_the_front_inside_the_budget(flagship):
    best, points = read(flagship[1] / "best.yaml"), read(flagship[1] / "pareto.yaml")["points"]
    for figure in ("peak_memory_gib", "tokens_per_s_per_gpu"):
        values = [point["result"][figure] for point in points]
        assert values == sorted(set(values))
    inside = [p for p in points if p["result"]["peak_memory_gib"] <= best["result"]["memory_budget_gib"]]
    assert len(inside) > 5
    assert inside[-1]["config"] == best["config"]


@pytest.mark.parametrize("budget", ["45GiB", "56GiB", "66GiB"])
def test_the_front_answers_another_budget_nearly_as_well_as_a_new_study(flagship, run, tmp_path, budget):
    assert (
        run("export", flagship[1], "--to", "best", "--memory-budget", budget, "--out", "other.yaml")[0] == 0
    )
    afresh = package.tune(
        "esm2-15b", 8, backend="predict", gpu_type="h100", memory_budget=budget, out="afresh"
    )
    assert package.load_best(tmp_path / "other.yaml").result.speed >= 0.98 * afresh.result.speed


def test_the_choices_that_the_study_names_can_be_exported(flagship, run):
    status, said = run("export", flagship[1], "--to", "megatron-lm", "--point", "SAFER")
    safer = read(flagship[1] / "pareto.yaml")["named"]["safer"]["config"]
    assert (status, f"--micro-batch-size {safer['micro_batch_size']}" in said) == (0, True)
    assert "offload" not in said


def test_stock_optuna_opens_the_journal_and_agrees(flagship):
    storage = JournalStorage(JournalFileBackend(str(flagship[1] / "journal.log")))
    fastest = max(
        optuna.load_study(study_name="autotune", storage=storage).best_trials, key=lambda t: t.values
    )
    winner = package.load_best(flagship[1]).config
    assert Config.parse(fastest.user_attrs["config"]) == winner
    assert Config.parse(fastest.user_attrs["config"] | fastest.params) == winner


def test_a_predicted_winner_keeps_a_margin_unless_nothing_else_fits(flagship, run, tmp_path):
    result = read(flagship[1] / "best.yaml")["result"]
    assert result["peak_memory_gib"] * 1.05 <= result["memory_budget_gib"]
    assert "of host memory per node" in flagship[0].stdout
    assert run(*SMALL, "--out", "wide")[0] == 0
    least = read(tmp_path / "wide/pareto.yaml")["points"][0]["result"]["peak_memory_gib"]
    status, output = run(*SMALL, "--memory-budget", f"{least * 1.01:.3f}GiB", "--out", "tight")
    assert status == 0
    assert "does not keep the safety margin" in output


def test_nothing_fits_says_by_how_much_and_what_would_help(run, tmp_path):
    status, said = run("--model", "esm2-15b", "--gpus", 1, "--backend", "predict", "--out", "s")
    assert status == 3
    assert "GiB over the budget" in said
    assert "fit on --gpus 2" in said
    assert not (tmp_path / "s/best.yaml").exists()
    assert "No config fits" in (tmp_path / "s/report.html").read_text()


def test_a_host_budget_that_nothing_meets_is_named(run):
    status, said = run(*SMALL, "--host-memory-budget", "1MiB")
    assert (status, "Raise --host-memory-budget" in said) == (3, True)


def test_an_earlier_answer_is_set_aside_when_a_new_budget_has_none(run, tmp_path):
    assert run(*SMALL, "--out", "s")[0] == 0
    before = (tmp_path / "s/best.yaml").read_text()
    assert run(*SMALL, "--out", "s", "--memory-budget", "1GiB")[0] == 3
    assert not (tmp_path / "s/best.yaml").exists()
    assert (tmp_path / "s/best.yaml.superseded").read_text() == before


def test_fixed_knobs_hold_on_the_whole_front(run, tmp_path):
    assert (
        run(*SMALL, "--out", "s", "--fix", "Grad-Reduce-In-FP32=True", "--fix", "micro_batch_size=4")[0] == 0
    )
    with (tmp_path / "s/trials.csv").open() as file:
        assert {(r["grad_reduce_in_fp32"], r["micro_batch_size"]) for r in csv.DictReader(file)} == {
            ("true", "4")
        }


def test_the_memory_space_keeps_the_baseline_s_layout(run, tmp_path):
    (tmp_path / "mine.yaml").write_text("tensor_model_parallel_size: 2\nmicro_batch_size: 8\n")
    assert run(*SMALL, "--out", "s", "--space", "memory", "--baseline", "mine.yaml")[0] == 0
    configs = [point["config"] for point in read(tmp_path / "s/pareto.yaml")["points"]]
    assert len(configs) > 1
    assert {(c["tensor_model_parallel_size"], c["micro_batch_size"]) for c in configs} == {(2, 8)}


def test_a_baseline_that_nothing_beats_is_kept(run, tmp_path):
    run(*SMALL, "--out", "first")
    status, said = run(*SMALL, "--out", "second", "--baseline", "first/best.yaml")
    assert (status, "Keep what you have" in said) == (0, True)
    assert read(tmp_path / "second/best.yaml")["config"] == read(tmp_path / "first/best.yaml")["config"]


def test_a_target_limits_the_search_and_gets_its_export(run, tmp_path):
    assert run(*SMALL, "--out", "s", "--target", "BioNeMo")[0] == 0
    assert all(
        p["config"]["recompute_granularity"] is None for p in read(tmp_path / "s/pareto.yaml")["points"]
    )
    (exported,) = (tmp_path / "s").glob("*bionemo*")
    assert "--micro-batch-size" in exported.read_text()


def test_the_user_s_own_arguments_come_back_whole_with_a_diff(run, tmp_path):
    (tmp_path / "args.txt").write_text(
        "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 --vocab-size 50257\n"
        "--max-position-embeddings 2048 --micro-batch-size 1 --global-batch-size 64 --bf16 --lr 0.000321\n"
    )
    status, said = run("--from", "args.txt", "--gpus", 4, "--backend", "predict", "--out", "s")
    assert (status, "faster than your baseline" in said, "Changes to your arguments" in said) == (
        0,
        True,
        True,
    )
    (exported,) = (tmp_path / "s").glob("*megatron*")
    assert "--lr 0.000321" in exported.read_text()


def test_a_dry_run_states_the_cost_and_writes_nothing(run, tmp_path):
    status, said = run(*SMALL, "--dry-run")
    assert (status, "GPU-hours" in said) == (0, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--gpus", 8], "--model"),
        (["--model", "gpt2"], "--gpus"),
        (["--model", "gpt2", "--gpus", 0], "from 1 to"),
        ([*SMALL, "--memory-budget", "72"], "with a unit"),
        ([*SMALL, "--memory-budget", "200GiB"], "more than the"),
        ([*SMALL, "--time-budget", "soon"], "not a duration"),
        ([*SMALL, "--trials", 0], "--trials"),
        ([*SMALL, "--fix", "micro_batch_size"], "KNOB=VALUE"),
        ([*SMALL, "--fix", "micro_batch=2"], "Did you mean 'micro_batch_size'"),
        ([*SMALL, "--fix", "micro_batch_size=5"], "must divide the global batch"),
        ([*SMALL, "--space", "memry"], "Did you mean 'memory'"),
        ([*SMALL, "--target", "nemo"], "Did you mean 'nemo"),
        ([*SMALL, "--baseline", "absent.yaml"], "Cannot read absent.yaml"),
        ([*SMALL, "--slurm-account", "a"], "need --slurm"),
        (["report", "."], "not a study"),
        (["dashboard", "."], "not a study"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(run, tmp_path, arguments, complaint):
    status, said = run(*arguments)
    assert (status, complaint in said) == (2, True), said
    assert not list(tmp_path.iterdir())


def test_help_fits_two_screens_and_has_examples(run):
    status, said = run("--help")
    assert (status, "Examples" in said) == (0, True)
    assert len(said.splitlines()) <= 80


def test_the_python_call_returns_what_it_wrote(tmp_path):
    best = package.tune("esm2-650m", 2, backend="predict", fix={"micro_batch_size": 4}, out=tmp_path)
    assert best == package.load_best(tmp_path / "best.yaml")
    with pytest.raises(package.NothingFitsError):
        package.tune("esm2-650m", 2, backend="predict", memory_budget="1GiB", out=tmp_path)


def test_the_driver_never_imports_torch():
    script = (
        "import autotune, importlib, pkgutil, sys\n"
        "for module in pkgutil.walk_packages(autotune.__path__, 'autotune.'):\n"
        "    if not module.name.endswith('__main__') and '.trials' not in module.name:\n"
        "        importlib.import_module(module.name)\n"
        "print('autotune.study.run' in sys.modules, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "True False\n"
