"""Tables and single configs get the same answers, and the parts add up."""

import numpy as np
import pytest

from autotune.job.loading import make_job
from autotune.job.software import Software, plain_torch
from autotune.predictor.predict import predict_config, predict_configs, predict_table, time_parts
from autotune.predictor.prediction import Predictions
from autotune.space.legal import legal_configs
from autotune.space.space import load_space

JOBS = {
    "esm": (make_job("esm2-15b", 8), Software()),
    "llama": (make_job("llama3-8b", 32, gpu_type="a100", global_batch_size=32), Software()),
    "muon": (make_job("esm2-35m", 8, optimizer="muon", global_batch_size=16), plain_torch("cuda")),
    "one gpu": (make_job("gpt2", 1, gpu_type="l40s"), Software()),
    "cpu": (make_job("bert-base", 4, gpu_type="cpu"), plain_torch("cpu")),
}


@pytest.fixture(scope="module", params=JOBS)
def table(request):
    space = load_space("default").holding({"attention_backend": "flash"} if request.param == "llama" else {})
    return legal_configs(*JOBS[request.param], space).table


@pytest.mark.filterwarnings("error")
def test_every_legal_config_gets_a_possible_prediction(table):
    job, figures = table.job, predict_table(table)
    assert all(np.isfinite(column).all() and (column > 0).all() for column in figures)
    assert (figures.peak_memory_gib >= figures.peak_allocated_gib).all()
    matrices = job.model.parameters - job.model.vocab_size * job.model.hidden_size
    assert (6 * matrices * job.tokens_per_s_per_gpu(figures.step_time_s) < job.gpu.bf16_tflops * 1e12).all()


def test_a_config_is_predicted_alike_in_any_company(table):
    rows = np.random.default_rng(0).choice(len(table), 300)
    configs, whole, parts = (
        [table.config(row) for row in rows],
        predict_table(table),
        time_parts(table.take(rows)),
    )
    predictions = predict_configs(table.job, configs, table.software)
    for name in Predictions._fields:
        np.testing.assert_allclose([getattr(p, name) for p in predictions], getattr(whole, name)[rows])
    # The table's parts are the slowest stage's, and a prediction's are the mean over the stages.
    np.testing.assert_allclose(sum(parts.values()), whole.step_time_s[rows])
    one_stage = table.pp[rows] == 1
    assert one_stage.any()
    for label, seconds in parts.items():
        means = np.array([p.time_s.get(label, 0) for p in predictions])
        np.testing.assert_allclose(means[one_stage], seconds[one_stage], atol=1e-12)
    for config, prediction in zip(configs, predictions, strict=True):
        assert sum(prediction.memory_gib.values()) == pytest.approx(prediction.peak_memory_gib)
        assert sum(prediction.time_s.values()) == pytest.approx(prediction.step_time_s)
        assert min(*prediction.memory_gib.values(), *prediction.time_s.values()) > 0, config
        assert len(prediction.stage_allocated_gib) == config.pipeline_model_parallel_size
    alone = predict_config(table.job, configs[0], table.software)
    assert alone.memory_gib == pytest.approx(predictions[0].memory_gib)
    assert (alone.result().evidence, alone.result().speed) == ("predicted", alone.tokens_per_s_per_gpu)


def test_no_configs_no_predictions(table):
    assert predict_configs(table.job, [], table.software) == []
    assert len(predict_table(table.take(slice(0))).step_time_s) == 0
