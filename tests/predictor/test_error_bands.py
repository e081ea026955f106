"""A GPU type whose efficiencies are borrowed gets a wider band, and every command says so."""

import pytest
from support import in_process

from autotune.job.gpus import load_gpu, match_gpu
from autotune.job.loading import make_job
from autotune.predictor.error_bands import error_bands


@pytest.mark.parametrize("model", ["llama3-8b", "mixtral-8x7b"])
def test_borrowed_efficiencies_widen_the_band_for_time_only(model):
    own, borrowed = (error_bands(make_job(model, 8, gpu_type=name)) for name in ("h100", "h20"))
    assert borrowed.step_time.low < own.step_time.low < 1 < own.step_time.high < borrowed.step_time.high
    assert borrowed.peak_memory == own.peak_memory


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("like: h100\ninter_node_bandwidth: 12.5", None),
        ("like: h100\nbf16_tflops: 800", "h100-80gb"),
        ("like: h100\nbf16_tflops: 800\nmatmul_efficiency: 0.8", None),
        ("like: mi355x\nmemory_gib: 200", "mi325x-256gb"),
        (
            "{memory_gib: 32, bf16_tflops: 200, memory_bandwidth: 1800, intra_node_bandwidth: 64, "
            "inter_node_bandwidth: 3, host_bandwidth: 64}",
            "a typical GPU",
        ),
    ],
)
def test_a_users_type_borrows_unless_it_is_the_same_chip_or_has_its_own_figures(tmp_path, text, source):
    (tmp_path / "mine.yaml").write_text(text)
    assert load_gpu(str(tmp_path / "mine.yaml")).borrowed_from == source


@pytest.mark.parametrize(
    ("model", "wider"),
    [("nemotron-h-8b", True), ("qwen3.5-27b", True), ("glm-5", True), ("deepseek-v3", False)],
)
def test_hybrids_and_sparse_attention_get_a_wider_band(model, wider):
    for gpu_type in ("h100", "mi325x"):
        assert (error_bands(make_job(model, 8, gpu_type=gpu_type)).step_time.high > 1.4) == wider


def test_another_board_of_a_chip_borrows():
    assert [match_gpu("NVIDIA H100", gib).borrowed_from for gib in (79.6, 63.4)] == [None, "h100-80gb"]


@pytest.mark.parametrize("command", [["predict"], ["plan"], ["--backend", "predict"]], ids=" ".join)
@pytest.mark.parametrize(("gpu_type", "warned"), [("mi355x", True), ("h100", False)])
def test_commands_name_borrowed_efficiencies_and_amd(tmp_path, monkeypatch, command, gpu_type, warned):
    monkeypatch.chdir(tmp_path)
    done = in_process(*command, "--model", "esm2-8m", "--gpus", 1, "--gpu-type", gpu_type)
    said = " ".join((done.stdout + done.stderr).split())
    assert "About 80% of published runs" in said
    assert ("come from mi325x-256gb" in said, "AMD GPUs are predicted only" in said) == (warned, warned)
