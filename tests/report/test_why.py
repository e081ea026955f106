"""The explanation of a winner, and the picture of its step."""

import re

import pytest
from scripted import as_predicted, problem, run
from support import in_process

from autotune import tune
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.predictor.predict import predict_config
from autotune.report.knob_effects import knob_effects
from autotune.report.why import steps_to_winner
from autotune.storage.study_dir import load_study

STEP = re.compile(r"^ +([-+]\d+\.\d)% +\S+(?: [GM]iB)? {2}(\w+): ", re.MULTILINE)


def test_the_printed_steps_name_every_change_and_add_up_to_the_stated_gain(flagship):
    folder, said = flagship
    recommendation = load_study(folder).recommendation
    why = said[said.index("What changes from") : said.index("What limits")]
    for name in recommendation.winner.config.changes(recommendation.baseline.config):
        assert why.count(f" {name}: ") == 1
    stated = float(re.search(r"(\d+\.\d)% faster than the default baseline", said)[1])
    assert sum(float(gain) for gain, _ in STEP.findall(why)) == pytest.approx(stated)


def test_the_flagship_shows_what_its_knobs_are_worth_and_only_a_few_points(flagship):
    said = flagship[1]
    worth = said[said.index("What these knobs") : said.index("Pareto front")]
    for name in (
        "recompute_granularity",
        "cpu_offloading_num_layers",
        "overlap_grad_reduce",
        "average_in_collective",
    ):
        assert re.search(rf"%.* {name}: ", worth)
    assert re.search(
        r"grad_reduce_in_fp32: true -> false, ruled out: a step adds up \d+ micro batches", worth
    )
    assert 3 <= len(re.findall(r"^ +\d+ +[\d,]+ +\d+\.\d GiB", said, re.MULTILINE)) <= 6
    assert re.search(r"help most: packing the rows .* fp8", said)


def test_a_measured_studys_steps_add_up_to_the_measured_gain_and_memory():
    study = run(
        lambda spec: as_predicted(
            spec, speed=1 + 0.1 * (spec.role != "baseline" and spec.config.pipeline_model_parallel_size > 1)
        ),
        problem(),
    )
    steps, recommendation = steps_to_winner(study), study.recommendation
    assert sum(step.gain for step in steps) == pytest.approx(recommendation.gain, abs=5e-4)
    freed = recommendation.winner.result.memory - recommendation.baseline.result.memory
    assert sum(step.memory_gib for step in steps) == pytest.approx(freed)
    assert "measured figures differ" in steps[-1].reason


def test_matrix_products_take_as_long_however_unevenly_the_layers_are_split():
    job, even = make_job("llama3-8b", 8), Config(pipeline_model_parallel_size=4)
    uneven = even.but(pipeline_model_parallel_layout="Et*14|t*6|t*6|t*6L")
    one, other = (predict_config(job, config, Software()) for config in (even, uneven))
    assert other.time_s["matrix products"] == pytest.approx(one.time_s["matrix products"])
    assert other.time_s["waiting for the slowest stage"] > one.time_s["waiting for the slowest stage"]
    assert sum(other.time_s.values()) == pytest.approx(other.step_time_s)
    assert other.stage_busy_s[0] > 2 * other.stage_busy_s[1]


def test_a_label_names_a_held_knob_only_where_it_differs():
    own = Config(
        attention_backend="flash", pipeline_model_parallel_size=2, pipeline_model_parallel_layout="Et*9|t*7L"
    )
    assert str(own) == "pp2 mbs1 chunks:7-9"
    assert own.label(Config()) == "pp2 mbs1 chunks:7-9 attention:flash"
    assert "attention_backend=" in Config().label(own)


def test_when_nothing_fits_the_terminal_says_where_the_memory_goes_and_what_the_host_needs(tmp_path):
    flags = "--model=esm2-3b --gpus=1 --memory-budget=8GiB --backend=predict --space=memory"
    done = in_process(*flags.split(), "--out", tmp_path)
    assert done.returncode == 3 and re.search(r"most of its memory goes to: .*gradients", done.stderr)
    assert re.search(r"fit on --gpus \d+, and on no fewer. It needs .* of host memory per node", done.stderr)


def test_a_knob_has_one_row_for_each_change_though_the_layers_could_be_split_another_way(tmp_path):
    held = {"tensor_model_parallel_size": 4, "pipeline_model_parallel_size": 2, "context_parallel_size": 1}
    tune("llama3-70b", 8, lora_rank=16, backend="predict", space="memory", fix=held, out=tmp_path)
    study = load_study(tmp_path)
    winner = study.recommendation.winner
    even = winner.but(config=Config(**held, sequence_parallel=True))
    rows = [(effect.knob, effect.change) for effect in knob_effects(study, even, ["tp_comm_overlap"])]
    assert rows == [("tp_comm_overlap", "true")]
