"""`autotune predict`, as a user runs it."""

import json
import subprocess
import sys

import pytest
from support import TINY_ESM, in_process

FLAGSHIP = ("predict", "--model", "esm2-15b", "--gpus", 8)
SPLIT = ("--fix", "tensor_model_parallel_size=2", "--fix", "pipeline_model_parallel_size=2")


def document(*arguments):
    run = in_process(*arguments, "--json")
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_json_gives_the_defaults_verdict():
    answer = document(*FLAGSHIP)
    assert (answer["parameters"], answer["fits"], answer["evidence"]) == (15_129_098_273, False, "predicted")
    assert answer["config"]["grad_reduce_in_fp32"] and answer["config"]["micro_batch_size"] == 1
    assert answer["headroom_gib"] == pytest.approx(0.9 * 79.11 - answer["peak_memory_gib"])
    assert answer["tokens_per_s_per_gpu"] == pytest.approx(2048 * 1024 / 8 / answer["step_time_s"])


@pytest.mark.parametrize(
    ("budget", "answer_line"),
    [
        ((), "Fits, with"),
        (("--memory-budget", "40GiB"), "over the budget of 40.0 GiB"),
        (("--host-memory-budget", "8GiB"), "over the host memory budget"),
    ],
)
def test_the_breakdown_ends_in_a_verdict(budget, answer_line):
    run = in_process(*FLAGSHIP, *SPLIT, *budget)
    assert run.returncode == 0, run.stderr
    for words in ("Predicted peak memory", "optimizer state", "stage 1", "matrix products", answer_line):
        assert words in run.stdout
    assert document(*FLAGSHIP, *SPLIT, *budget)["fits"] == (not budget)


def test_an_illegal_config_is_refused_with_its_reason():
    run = in_process(*FLAGSHIP, "--fix", "context_parallel_size=2")
    assert (run.returncode, run.stdout) == (2, "")
    assert "padding mask" in run.stderr and "Traceback" not in run.stderr


def test_a_users_run_is_the_config_and_fixes_change_it(tmp_path):
    script = tmp_path / "arguments.txt"
    script.write_text(
        "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 --vocab-size 50257 "
        "--max-position-embeddings 2048 --micro-batch-size 4 --global-batch-size 64 --bf16 "
        "--tensor-model-parallel-size 2"
    )
    config = document("predict", "--from", script, "--gpus", 8, "--fix", "micro_batch_size=2")["config"]
    assert (config["tensor_model_parallel_size"], config["micro_batch_size"]) == (2, 2)


def test_a_models_name_stays_text(tmp_path):
    path = tmp_path / "[bold]esm.json"
    path.write_text(json.dumps(TINY_ESM))
    assert "[bold]esm" in in_process("predict", "--model", path, "--gpus", 1, "--seq-length", 64).stdout


def test_it_imports_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-P", "-m", "autotune", *map(str, FLAGSHIP)]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    packages = {line.split("|")[-1].strip().split(".")[0] for line in imports.splitlines()}
    assert "numpy" in packages and not packages & {"torch", "optuna", "scipy", "megatron", "huggingface_hub"}


def test_a_prediction_for_a_gpu_has_an_error_band_that_is_wider_in_fp8():
    def band(*flags):
        answer = json.loads(
            in_process("predict", "--model", "llama3-1b", "--gpus", 8, "--json", *flags).stdout
        )
        bands = answer["error_band"]
        for name in ("step_time_s", "tokens_per_s_per_gpu", "peak_memory_gib") if bands else ():
            assert bands[name][0] < answer[name] < bands[name][1]
        return bands and bands["step_time_s"][1] / bands["step_time_s"][0]

    assert band() < band("--precision", "fp8") and band("--gpu-type", "cpu") is None
