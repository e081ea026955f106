"""The built-in trainer on Transformer Engine's own layers, offload and context parallelism."""

import json
from pathlib import Path

import pytest
from megatron_memory import case, compare
from support import autotune, needs_te_standin, tiny_job
from trial_runs import assert_same_training, peak, request, run_trials

from autotune.job.software import STANDIN_KERNELS, Software
from autotune.knobs.config import Config
from autotune.predictor.predict import predict_config
from autotune.records.best import load_best
from autotune.storage.study_dir import load_study

pytestmark = [pytest.mark.megatron, pytest.mark.slow, needs_te_standin]
ON_CPU = Software(device="cpu")
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "intermediate_size": 128,
    "vocab_size": 64,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("te")


@pytest.fixture(scope="module")
def reports(root):
    llama, esm = tiny_job(family="llama", num_layers=2), tiny_job(num_layers=2)
    split = Config(tensor_model_parallel_size=2, sequence_parallel=True, micro_batch_size=4)
    runs = {
        "llama": (llama, Config(micro_batch_size=4), {}),
        "context": (llama, Config(context_parallel_size=2, micro_batch_size=8), {"profile": True}),
        "esm": (esm, Config(micro_batch_size=4), {}),
        "esm staged": (esm, Config(pipeline_model_parallel_size=2, micro_batch_size=4), {}),
        "llama staged": (llama, Config(pipeline_model_parallel_size=2, micro_batch_size=4), {}),
        "esm split": (esm, split, {"rehearse": True, "measure_memory": True}),
    }
    requests = {
        name: request(job, config, software=ON_CPU, steps=3, **more)
        for name, (job, config, more) in runs.items()
    }
    return run_trials(root, requests, program=[str(Path(__file__).parents[1] / "helpers/compiled_calls.py")])


@pytest.mark.parametrize("name", ["esm staged", "llama staged"])
def test_every_stage_has_compiled_its_layers_kernels_before_the_first_step(reports, root, name):
    for rank in range(2):
        warmed, used = (
            json.loads((root / name / f"compiled-{p}-{rank}.json").read_text()) for p in ("build", "timed")
        )
        assert len(used) >= 3 and set(used) <= set(warmed)


def test_context_parallelism_passes_keys_round_and_trains_the_same(reports):
    assert_same_training([reports["context"][0].but(steps=reports["context"][0].steps[:3])], reports["llama"])
    assert reports["context"][0].collectives["send"] > 0


def test_the_flagship_s_family_trains_the_same_when_split_and_restores_its_checkpoint(reports):
    assert_same_training(reports["esm split"], reports["esm"])
    assert [one.error for one in reports["esm split"][0].rehearsals] == [None] * 3
    assert peak(reports["esm split"]) > 0


def test_offload_wins_a_study_whose_budget_calls_for_it(tmp_path, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_TE_STANDIN")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    # Transformer Engine offloads only tensors of 2^18 elements or more.
    (tmp_path / "space.yaml").write_text("knobs: {micro_batch_size: 128, cpu_offloading_num_layers: [0, 1]}")
    (tmp_path / "baseline.yaml").write_text("micro_batch_size: 128")
    job = [
        "--model",
        tmp_path,
        "--gpus",
        1,
        "--backend",
        "cpu",
        "--seq-length",
        32,
        "--global-batch-size",
        128,
    ]
    files = ["--space", tmp_path / "space.yaml", "--baseline", tmp_path / "baseline.yaml"]

    done = autotune(*job, *files, "--memory-budget", "24MiB", "--out", tmp_path / "study")

    assert done.returncode == 0, done.stdout + done.stderr
    study, best = load_study(tmp_path / "study"), load_best(tmp_path / "study")
    plain, offloaded = (trial.result for trial in study.trials if trial.searched)
    assert best.config.cpu_offloading_num_layers == 1
    assert plain.memory > study.setup.budget.memory_gib > offloaded.memory
    assert offloaded.losses == plain.losses
    assert {check.status for check in study.recommendation.checks} == {"passed"}
    assert STANDIN_KERNELS in " ".join(done.stdout.split())

    report = json.loads((tmp_path / "study" / study.trials[1].folder / "rank0.json").read_text())
    assert report["peak_offloaded_bytes"] / 2**30 == pytest.approx(plain.memory - offloaded.memory, rel=0.2)
    predicted = predict_config(best.job, best.config, ON_CPU)
    assert predicted.peak_memory_gib == pytest.approx(offloaded.memory, rel=0.05)


def test_predicted_memory_is_within_two_percent_of_traces_at_full_size(tmp_path):
    cases = [
        case("esm2-15b", "mbs=4 offload=24"),
        case("esm2-15b", "tp=2 mbs=8 sp block=24"),
        case("llama3-8b", "offload=30"),
        case("llama3-8b", "tp=2 selective=mlp"),
    ]
    errors = {one.name: one.error for one in compare(tmp_path, cases, meta=True, software=Software())}
    assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=0.02)


def test_the_trace_command_offloads_through_transformer_engine(monkeypatch):
    monkeypatch.delenv("AUTOTUNE_TE_STANDIN")
    fixes = [f"--fix={knob}" for knob in ("cpu_offloading_num_layers=3", "micro_batch_size=64")]
    done = autotune("predict", "--model", "esm2-8m", "--gpus", 1, *fixes, "--trace", "--json")
    assert STANDIN_KERNELS in done.stderr
    figures = json.loads(done.stdout)
    assert figures["traced_offloaded_gib"] > 0.5 * figures["peak_allocated_gib"]
