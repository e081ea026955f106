"""Checks how the documents' lengths change a prediction, and how the speed is then told."""

import pytest
import yaml
from support import in_process

import autotune
from autotune.job.documents import Documents
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.models.costs import ATTENTION
from autotune.predictor.predict import predict_config
from autotune.space.rules import violations


def predicted(model, lengths, packed):
    job = make_job(model, 8, seq_length=8192, packed=packed, documents=lengths and Documents(lengths=lengths))
    return predict_config(job, Config(), Software())


def test_attention_follows_the_documents_and_memory_does_not():
    whole, even, mixed = (predicted("llama3-8b", n, True) for n in (None, (512,), (16, 16, 16, 2000)))
    assert even.time_s[ATTENTION] < mixed.time_s[ATTENTION] < whole.time_s[ATTENTION] / 3
    assert even.peak_memory_gib == mixed.peak_memory_gib == whole.peak_memory_gib


def test_only_a_padding_mask_lets_attention_skip_padding():
    assert predicted("llama3-8b", (512,), False) == predicted("llama3-8b", None, False)
    short, whole = (predicted("esm2-650m", lengths, False) for lengths in ((512,), None))
    assert short.time_s[ATTENTION] < whole.time_s[ATTENTION] / 10


def test_packing_has_rules_of_its_own():
    esm, llama = make_job("esm2-650m", 8), make_job("llama3-8b", 8)
    context, rows = Config(context_parallel_size=2), Config(micro_batch_size=2)
    assert violations(esm, Software(), context)
    assert not violations(esm.but(packed=True), Software(), context)
    assert not violations(esm.but(packed=True), Software(), rows)
    assert "micro batch of 1" in violations(llama.but(packed=True), Software(), rows)[0]


def test_real_tokens_leave_out_padding():
    padded, packed = (autotune.predict("esm2-650m", 8, mean_length=256, packed=on) for on in (False, True))
    assert padded["real_tokens_per_s_per_gpu"] == pytest.approx(padded["tokens_per_s_per_gpu"] / 4)
    assert packed["real_tokens_per_s_per_gpu"] == packed["tokens_per_s_per_gpu"]
    gain = packed["real_tokens_per_s_per_gpu"] / padded["real_tokens_per_s_per_gpu"]
    said = in_process("predict", "--model", "esm2-650m", "--gpus", 8, "--mean-length", 256).stdout
    assert f"{padded['real_tokens_per_s_per_gpu']:,.0f} real tokens/s/GPU" in said
    assert f"{gain:.1f} times as many" in said


def test_without_lengths_only_proteins_are_told_of_packing():
    assert "Swiss-Prot" in in_process("predict", "--model", "esm2-650m", "--gpus", 8).stdout
    assert "--packed" not in in_process("predict", "--model", "llama3-8b", "--gpus", 8).stdout


def test_a_plans_days_count_real_tokens():
    (option,) = autotune.plan("esm2-8m", 1, tokens="1B", mean_length=256)["options"]
    assert option["days"] == pytest.approx(1e9 / option["real_tokens_per_s_per_gpu"] / 86400)


def test_a_study_gives_real_tokens_in_every_output(tmp_path):
    job = ("--model", "esm2-8m", "--gpus", 1, "--mean-length", 256, "--backend", "predict")
    said = in_process(*job, "--out", tmp_path).stdout
    result = yaml.safe_load((tmp_path / "best.yaml").read_text())["result"]
    assert result["real_tokens_per_s_per_gpu"] == pytest.approx(result["tokens_per_s_per_gpu"] / 4)
    real = f"{result['real_tokens_per_s_per_gpu']:,.0f}"
    assert f"{real} real tokens/s/GPU" in said
    assert "With --packed" in said
    assert f"<dt>real tokens/s/GPU</dt><dd>{real}" in (tmp_path / "report.html").read_text()
