"""`--measure-on`: proxies, what is projected from them, and the confirmation at full size."""

import json
import os
import random
import shlex
from dataclasses import replace

import pytest
from own_script import PATH, copy_project, needs_training
from scripted import SPACE, as_predicted, failed, problem, run
from support import TINY_ESM, autotune

from autotune import InputError, tune
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.models.blocks.attention import Attention
from autotune.predictor.predict import predict_config
from autotune.projection.project import project
from autotune.projection.proxy import proxy_of
from autotune.records.best import load_best
from autotune.records.result import Budget
from autotune.records.study import Setup
from autotune.search.shortlist import ShortlistSampler
from autotune.space.quick import quick_candidates
from autotune.space.rules import violations
from autotune.space.space import load_space
from autotune.storage.study_dir import load_study

BUDGET = Budget(memory_gib=72)


def setup_of(job, measure_on):
    return Setup(job=job, backend="cuda", software=Software(), budget=BUDGET, measure_on=measure_on)


def measured(job, config, *, time=1.0, more_gib=0.0):
    result = predict_config(job, config, Software()).result().but(evidence="measured", backend="cuda")
    return result.but(step_time_s=time * result.step_time_s, peak_memory_gib=result.memory + more_gib)


@pytest.mark.parametrize(
    ("model", "gpus", "more"),
    [("llama3-70b", 512, {"seq_length": 32768}), ("esm2-15b", 48, {}), ("deepseek-v3", 256, {})],
)
def test_every_proxy_is_a_legal_job_with_the_same_tokens_and_widths_on_a_rank(model, gpus, more):
    job, chance = make_job(model, gpus, **more), random.Random(0)
    table = quick_candidates(job, Software(), load_space("default"), {}, BUDGET, 32).table
    for row in chance.sample(range(len(table)), 12):
        config, ranks = table.config(row), chance.choice([1, 2, 6, 8, 16])
        small, own = proxy_of(setup_of(job, ranks), config)
        assert type(job).parse(small.model_dump()).gpus == ranks
        assert not violations(small, Software(), own), (config, ranks)

        def on_a_rank(job, config):
            tokens = config.micro_batch_size * job.seq_length / config.context_parallel_size
            widths = (job.model.blocks_of(Attention)[0].query_size, job.model.ffn_hidden_size)
            return tokens, *(width / config.tensor_model_parallel_size for width in widths)

        assert on_a_rank(small, own) == on_a_rank(job, config)


def test_replicas_go_first_then_stages_and_layers():
    config = Config(tensor_model_parallel_size=4, pipeline_model_parallel_size=2)
    job = make_job("llama3-8b", 512)
    small, own = proxy_of(setup_of(job, 8), config)
    assert (small.model, own, own.micro_batches(small)) == (job.model, config, config.micro_batches(job))

    job, config = make_job("llama3-70b", 512), config.but(pipeline_model_parallel_size=4)
    small, own = proxy_of(setup_of(job, 8), config)
    assert (own.tensor_model_parallel_size, own.pipeline_model_parallel_size) == (4, 2)
    assert 2 < small.model.num_layers < 40  # fewer than two stages', to make room for unsharded state
    assert predict_config(small, own, Software()).peak_memory_gib < 0.8 * job.gpu.memory_gib


def test_a_proxy_s_errors_carry_over_but_the_network_stays_in_doubt():
    job = make_job("llama3-70b", 512)

    def projected(config, **errors):
        proxy = proxy_of(setup_of(job, 8), config)
        return project(setup_of(job, 8), config, proxy, measured(*proxy, **errors)), measured(job, config)

    inside = Config(tensor_model_parallel_size=8, pipeline_model_parallel_size=4)
    result, predicted = projected(inside, time=1.3, more_gib=2)
    assert result.step_time_s / predicted.step_time_s == pytest.approx(1.3, abs=0.03)
    assert result.memory == pytest.approx(predicted.memory + 2)
    assert {"the network between nodes", "4 pipeline stages (it had 1)"} <= set(
        result.projection.not_exercised
    )

    across, predicted = projected(Config(tensor_model_parallel_size=32), time=1.3)
    assert across.step_time_s / predicted.step_time_s < result.step_time_s / measured(job, inside).step_time_s
    assert across.projection.speed_band > 1.5 * result.projection.speed_band


@pytest.fixture(scope="module")
def stages():
    """The problem at full size, with the trials of a scripted study on two GPUs."""
    whole = problem(SPACE)
    small = replace(whole, setup=whole.setup.but(measure_on=2))
    study = run(lambda spec: measured(spec.job, spec.config), small, trials=8)
    return study, replace(whole, projections=study.trials)


def at_full_size(of, answer):
    sampler = ShortlistSampler(of.candidates, of.projected, goes_on=False)
    return run(answer, of, trials=6, sampler=sampler, confirming=False)


def test_full_size_runs_only_the_best_few_that_were_projected(stages):
    first, whole = stages
    assert {trial.result.evidence for trial in first.trials} == {"projected"}
    assert "check" not in {trial.role for trial in first.trials}
    second = at_full_size(whole, as_predicted)
    configs = {trial.config for trial in second.trials}
    assert first.recommendation.winner.config in configs <= {trial.config for trial in first.trials}
    assert len(configs) <= 4
    assert {point.result.evidence for point in second.points} == {"measured"}


@pytest.mark.parametrize(
    "surprise", [lambda spec: failed("out_of_memory"), lambda spec: as_predicted(spec, 0.6)]
)
def test_a_surprise_at_full_size_brings_in_other_configs(stages, surprise):
    whole = replace(stages[1], projections=stages[0].trials[:2])  # which leaves good configs untried
    usual = {trial.config for trial in at_full_size(whole, as_predicted).trials if trial.role == "search"}
    second = at_full_size(whole, lambda spec: surprise(spec) if spec.config in usual else as_predicted(spec))
    assert second.recommendation.winner.config not in usual
    assert {trial.config for trial in second.trials if trial.role == "search"} - usual


@pytest.mark.megatron
@pytest.mark.slow
def test_two_cpu_ranks_project_four_which_then_confirm_it_in_the_same_folder(tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(TINY_ESM | {"num_hidden_layers": 8}))
    job = "--model tiny.json --gpus 4 --seq-length 64 --global-batch-size 16 --backend cpu"
    job += " --out s --space s.yaml --baseline b.yaml"
    (tmp_path / "b.yaml").write_text("{pipeline_model_parallel_size: 4, micro_batch_size: 2}")
    (tmp_path / "s.yaml").write_text("knobs: {pipeline_model_parallel_size: [1, 4], micro_batch_size: [2]}")
    done = autotune(*job.split(), "--measure-on", 2, "--no-confirm", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    first, best = load_study(tmp_path / "s"), load_best(tmp_path / "s")
    assert (best.result.evidence, best.job.gpus) == ("projected", 4)
    assert {trial.job.gpus for trial in first.trials} == {2}
    assert "PROJECTED" in (tmp_path / "s/best.yaml").read_text()
    assert "Projected from a proxy" in autotune("export", "s", "--to", "megatron-lm", cwd=tmp_path).stdout

    name, *flags = shlex.split(done.stdout.splitlines()[-1])
    done = autotune(*flags, "--no-confirm", cwd=tmp_path)
    assert (name, done.returncode) == ("autotune", 0), done.stdout + done.stderr
    second = load_study(tmp_path / "s")
    assert load_best(tmp_path / "s").result.evidence == "measured"
    assert second.projections == first.trials
    projected = {point.config: point.result.memory for point in first.points}
    assert {point.config.pipeline_model_parallel_size for point in second.points} == {1, 4}
    for point in second.points:
        assert projected[point.config] == pytest.approx(point.result.memory, rel=0.03)

    done = autotune(*job.split(), "--measure-on", 2, cwd=tmp_path)
    assert (done.returncode, "holds trials at full size" in done.stderr) == (2, True)


@needs_training
@pytest.mark.extended
def test_a_user_s_script_runs_as_a_narrower_and_shallower_model_on_one_rank(tmp_path):
    folder = copy_project(tmp_path)
    (tmp_path / "s.yaml").write_text("others: baseline")
    flags = ["--backend", "cpu", "--measure-on", 1, "--no-confirm", "--space", tmp_path / "s.yaml"]
    layout = ["--tensor-model-parallel-size", 2, "--pipeline-model-parallel-size", 2]
    env = os.environ | {"PATH": PATH, "RANKS": "4"}
    done = autotune(*flags, "--out", tmp_path / "s", "--", "bash", "train.sh", *layout, cwd=folder, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    study = load_study(tmp_path / "s")
    trial, model = study.trials[0], study.setup.job.model
    assert (trial.job.gpus, study.setup.job.gpus) == (1, 4)
    assert 2 * trial.job.model.num_layers == model.num_layers
    assert 2 * trial.job.model.num_attention_heads == model.num_attention_heads
    # Only a script that really built the smaller model needs this little.
    predicted = predict_config(trial.job, trial.proxy.config, study.setup.software)
    assert trial.proxy.result.memory == pytest.approx(predicted.peak_memory_gib, rel=0.1)
    assert done.stdout.rstrip().endswith("-- bash train.sh " + " ".join(map(str, layout)))


def test_a_count_that_is_no_part_of_the_job_is_refused():
    with pytest.raises(InputError, match="--measure-on must be from 1 to the job's 8 GPUs"):
        tune("gpt2", 8, measure_on=16, backend="predict")


def test_a_proxy_that_cannot_fit_keeps_the_layers_that_its_offload_needs():
    job = make_job("llama3-70b", 512, gpu_type="a10", seq_length=32768)
    config = Config(fine_grained_activation_offloading=True, offload_modules=("attn_proj", "core_attn"))
    small, own = proxy_of(setup_of(job, 2), config)
    assert (small.model.num_layers, own.offload_modules) == (2, config.offload_modules)
