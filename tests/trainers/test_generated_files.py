"""The examples and the knob reference stay in step with the code."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from export_cases import LLAMA, USER_FLAGS, best_of, read

from autotune import load_best, megatron_configs
from autotune.job.software import plain_torch
from autotune.trainers.export import able_targets

ROOT = Path(__file__).parents[2]
FLAGSHIP = ROOT / "examples" / "esm2-15b"


def test_the_knob_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "knobs.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python docs/knobs.py"


def test_the_flagships_examples_are_current_and_labelled_as_predicted(tmp_path):
    runpy.run_path(str(ROOT / "examples" / "regenerate.py"))["regenerate"](tmp_path)
    stale = "run python examples/regenerate.py"
    assert {path.name for path in FLAGSHIP.iterdir()} == {path.name for path in tmp_path.iterdir()}, stale
    for target in able_targets(load_best(FLAGSHIP).job):
        text = (FLAGSHIP / target.filename).read_text("utf-8")
        assert text == (tmp_path / target.filename).read_text("utf-8"), stale
        assert "Predicted, not measured" in text

    stored, fresh = load_best(FLAGSHIP), load_best(tmp_path)
    assert stored == fresh.but(result=stored.result), stale
    assert stored.result.evidence == "predicted"
    for name, value in fresh.result:  # the last digits depend on the processor
        assert getattr(stored.result, name) == (
            pytest.approx(value) if isinstance(value, float) else value
        ), stale


@pytest.mark.slow
def test_the_python_example_runs(tmp_path):
    script = ROOT / "examples" / "own_loop.py"
    done = subprocess.run([sys.executable, "-P", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (study,) = tmp_path.iterdir()
    best = load_best(study)
    assert f"{best.config}: " in done.stdout and "(predicted)" in done.stdout
    assert f"TransformerConfig: {best.job.model.num_layers} layers" in done.stdout
    assert f"grad_reduce_in_fp32={best.config.grad_reduce_in_fp32}" in done.stdout


@pytest.mark.megatron
@pytest.mark.filterwarnings("ignore")
def test_the_configs_for_ones_own_loop_have_the_users_update(tmp_path):
    run = read(tmp_path, USER_FLAGS + "--weight-decay 0.07 --adam-beta2 0.9 --calculate-per-token-loss")
    transformer, _, optimizer = megatron_configs(
        best_of(LLAMA, run.config, run.arguments, plain_torch("cuda"))
    )
    assert (optimizer.lr, optimizer.weight_decay, optimizer.adam_beta2) == (3e-4, 0.07, 0.9)
    assert transformer.calculate_per_token_loss
