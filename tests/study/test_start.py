"""Megatron starts a predicted winner before it is given, and judges the rules."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import starts
from own_script import PATH, contents, copy_project, needs_training
from slurm_cluster import wait_until
from support import needs_te_standin

import autotune
from autotune.job.loading import make_job
from autotune.job.software import Software, plain_torch
from autotune.knobs.config import Config
from autotune.launch.start_server import StartServers
from autotune.models import quantization
from autotune.records.protocol import TrialRequest
from autotune.records.start import Start
from autotune.space.rules import violations
from autotune.storage.study_dir import load_study
from autotune.study.shallow import shallow, stages_to_start
from autotune.study.start import Starter
from autotune.trials.errors import is_deliberate, note_made_up_value

SMALL = {"model": "gpt2", "gpus": 2, "backend": "predict", "space": "memory"}
SMALL_FIXES = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "context_parallel_size": 1}


def on_megatron(test):
    return needs_training(needs_te_standin(test))


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.delenv("AUTOTUNE_START_CHECK")
    monkeypatch.setenv("AUTOTUNE_TE_STANDIN", "1")
    monkeypatch.setenv("PATH", PATH)


@pytest.fixture(scope="module")
def extensions(tmp_path_factory):
    return tmp_path_factory.mktemp("torch_extensions")


@pytest.fixture(scope="module")
def starter(extensions):
    with pytest.MonkeyPatch.context() as patch, closing(StartServers()) as servers:
        patch.delenv("AUTOTUNE_TE_STANDIN")
        patch.setenv("TORCH_EXTENSIONS_DIR", str(extensions))
        servers.get(None, transformer_engine=True)  # A process that a test starts must end with that test.
        yield Starter(servers, None)


def test_fewer_layers_keep_every_kind_of_layer_and_every_knob():
    job = make_job("gemma3-12b", 16)
    config = Config(pipeline_model_parallel_size=2, virtual_pipeline_model_parallel_size=2)
    config = config.but(recompute_granularity="full", recompute_method="block", recompute_num_layers=7)
    small, fewer = shallow(job, Software(), config)
    assert (small.model.num_layers, len(small.model.distinct_layers)) == (8, 2)
    assert fewer == config.but(recompute_num_layers=2)


def test_a_hybrids_kinds_of_layer_keep_their_order():
    small, _ = shallow(make_job("nemotron-3-super", 64), Software(), Config(moe_grouped_gemm=True))
    assert small.model.hybrid.layers == "ME*"


def test_an_uneven_split_keeps_its_layers_and_a_stage_with_a_layer_of_its_own_is_started():
    job = make_job("deepseek-v3", 64)
    config = Config(pipeline_model_parallel_size=4, pipeline_model_parallel_layout="Ettt|t*29|t*29|L")
    assert shallow(job, Software(), config) == (job, config)
    assert stages_to_start(job, config) == [0, 3, 1]


def raised(source):
    try:
        exec(source, {"__name__": "megatron.core.example", "note": note_made_up_value})
    except BaseException as error:
        return error


@pytest.mark.parametrize(
    ("source", "deliberate"),
    [
        ("assert 1 > 2", True),
        ("raise ValueError('no such recipe')", True),
        ("None + 1", False),
        ("raise ImportError('no DeepEP')", False),
        ("import json; json.loads('')", False),
        ("note(); assert 1 > 2", False),
        ("from autotune.trials.hooks import around; around(object, 'lacking', None)", False),
    ],
)
def test_only_the_training_codes_own_checks_count_as_a_refusal(source, deliberate):
    assert is_deliberate(raised(source)) == deliberate


def answering(monkeypatch, status_of):
    monkeypatch.delenv("AUTOTUNE_START_CHECK")

    def start(self, trial):
        return Start(config=trial.config, status=status_of(trial.config), where="Megatron", reason="No.")

    monkeypatch.setattr(Starter, "start", start)


@pytest.mark.parametrize("status", ["not started", "refused"])
def test_a_failure_that_no_knob_explains_rejects_nothing_and_is_not_called_a_start(
    tmp_path, monkeypatch, status
):
    unchecked = autotune.tune(**SMALL, fix=SMALL_FIXES, out=tmp_path / "unchecked")
    assert unchecked.start == "The winner was not started on Megatron. AUTOTUNE_START_CHECK is 0."
    answering(monkeypatch, lambda config: status)
    best = autotune.tune(**SMALL, fix=SMALL_FIXES, out=tmp_path / "study")
    assert best.config == unchecked.config
    assert best.start.startswith("The winner was not started") and best.start.endswith("No.")
    assert best.start in (tmp_path / "study" / "report.html").read_text()


def test_a_refused_value_that_fix_holds_stays_with_a_warning_in_every_export(tmp_path, monkeypatch):
    answering(monkeypatch, lambda config: "refused" if config.micro_batch_size == 4 else "started")
    best = autotune.tune(
        **SMALL, fix=SMALL_FIXES | {"micro_batch_size": 4}, target="megatron-lm", out=tmp_path
    )
    assert best.config.micro_batch_size == 4
    assert "DO NOT queue this config" in (tmp_path / "megatron-lm.sh").read_text()


def test_a_python_that_cannot_load_megatron_starts_nothing(tmp_path):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\ncase "$*" in *survey*) exec {sys.executable} "$@";; esac\necho libtorch is damaged >&2\n'
    )
    python.chmod(0o755)
    trial = TrialRequest(
        job=make_job("gpt2", 1),
        config=Config(),
        software=plain_torch("cuda"),
        warmup_steps=(),
        timed_steps=(),
    )
    with closing(StartServers()) as servers:
        outcome = Starter(servers, str(python)).start(trial)
    assert outcome.status == "not started" and outcome.reason.endswith("libtorch is damaged")


@on_megatron
def test_a_winner_that_transformer_engine_refuses_gives_way_to_one_that_starts(
    tmp_path, monkeypatch, checking
):
    """A rule is removed, so that the search proposes a config that Transformer Engine refuses.

    Without its rule, the search overlaps tensor-parallel traffic in a precision that has no buffers.
    """
    wrong = quantization.RECIPES["blockwise"]._replace(has_overlap_buffers=True)
    monkeypatch.setitem(quantization.RECIPES, "blockwise", wrong)
    fix = SMALL_FIXES | {"tensor_model_parallel_size": 8, "use_megatron_fsdp": False}
    best = autotune.tune("llama3-8b", 8, precision="fp8-blockwise", backend="predict", fix=fix, out=tmp_path)
    refused, started = load_study(tmp_path).recommendation.starts
    assert (refused.status, refused.blamed) == ("refused", "tp_comm_overlap")
    assert "Userbuffers" in refused.reason
    assert started.config == best.config and not best.config.tp_comm_overlap
    assert "took a step through Megatron-LM, on megatron-core 0.2" in autotune.load_best(tmp_path).start


@on_megatron
def test_drawn_configs_that_the_rules_accept_all_start(starter):
    outcomes = {number: outcome for number, _, outcome in starts.legal(starter, seed=1, numbers=range(24))}
    assert {number: str(each) for number, each in outcomes.items() if each.status != "started"} == {}


OVERLAP = {"tensor_model_parallel_size": 2, "sequence_parallel": True, "tp_comm_overlap": True}
ROUTED = {"moe_token_dispatcher_type": "alltoall", "expert_model_parallel_size": 8}
GRAPHS = {"cuda_graph_impl": "transformer_engine", "cuda_graph_modules": ("moe_preprocess", "moe_router")}
GROUPS = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
OFFLOAD = {"fine_grained_activation_offloading": True, "offload_modules": ("attn_proj", "core_attn")}
DELAYED = {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True, "moe_grouped_gemm": True}
BROKEN = {
    "a lone offloaded layer": ("llama3-8b", OFFLOAD | {"pipeline_model_parallel_size": 2}, "Chunk mismatch"),
    "a knob that Megatron turns off": ("deepseek-v3", ROUTED | OVERLAP, "tp_comm_overlap is False"),
    "a ring over a window": ("mistral-7b", {"context_parallel_size": 2}, "No dot product attention backend"),
    "a graph that stops half-way": (
        "deepseek-v3",
        ROUTED | GRAPHS | {"moe_shared_expert_overlap": True},
        "IDLE",
    ),
    "groups with a second loss": ("deepseek-v3", ROUTED | GROUPS, "must be 1 for MTP"),
    "a lone attention layer": ("qwen3-next-80b-a3b", ROUTED | OFFLOAD, "Chunk mismatch"),
    "a weight read outside its layer": ("deepseek-v3.2", ROUTED | DELAYED, "Pop empty queue"),
    "grouped experts' biases": (
        "gpt-oss-20b",
        {"moe_grouped_gemm": True, "bias_dropout_fusion": True},
        "fusion",
    ),
}


@on_megatron
@pytest.mark.parametrize(("model", "knobs", "said"), BROKEN.values(), ids=BROKEN)
def test_megatron_refuses_what_one_rule_refuses(starter, model, knobs, said):
    job, config = make_job(model, 16), Config(**knobs)
    job = job.but(model=job.model.with_layers([0, job.model.num_layers - 1]))
    outcome = starts.start(starter, job, config)
    assert violations(job, Software(), config)
    assert outcome.status == "refused" and said in outcome.reason


@on_megatron
@pytest.mark.parametrize(("layers", "starts_well"), [([7, 8], False), ([1, 7], True)])
def test_graphs_keep_a_hybrids_prediction_in_fp8_only_if_experts_come_first(starter, layers, starts_well):
    job = make_job("nemotron-3-super", 64, precision="fp8")
    job = job.but(model=job.model.with_layers(layers))
    config = Config(**ROUTED | GRAPHS, moe_grouped_gemm=True, fp8_param_gather=True)
    config = config.but(expert_model_parallel_size=64, cuda_graph_modules=("attn", "moe_router"))
    assert (not violations(job, Software(), config)) == starts_well
    assert (starts.start(starter, job, config).status == "started") == starts_well


RECOMPUTED_NORMS = {"recompute_granularity": "selective", "recompute_modules": ("layernorm",)}
READS_VALUES = {
    "other ranks' lengths": ("glm-5", {}, {"context_parallel_size": 2, "cp_comm_type": "all_gather"}),
    "documents' ends": ("qwen3.5-27b", {"packed": True}, {}),
    "a sliced weight": (
        "glm-5",
        {"gpu_type": "b200", "precision": "mxfp8"},
        {"fp8_param_gather": True},
    ),
    "a recomputed norm": ("mixtral-8x7b", {}, RECOMPUTED_NORMS),
}


@on_megatron
@pytest.mark.parametrize(("model", "settings", "knobs"), READS_VALUES.values(), ids=READS_VALUES)
def test_code_that_needs_real_values_starts_and_compiles_nothing(starter, extensions, model, settings, knobs):
    job = make_job(model, 32, **settings)
    job = job.but(model=job.model.with_layers([0, job.model.num_layers - 1]))
    experts = {"expert_model_parallel_size": 8, "moe_grouped_gemm": True} if job.model.moe else {}
    outcome = starts.start(starter, job, Config(**knobs, **experts))
    assert outcome.status == "started", outcome.reason
    assert not list(extensions.iterdir())


@on_megatron
def test_a_start_that_hangs_ends_with_its_driver():
    """Selective recompute of an MLP with biases never finishes its backward pass."""
    hang = "Config(recompute_granularity='selective', recompute_modules=('mlp',))"
    call = f"start(Starter(StartServers(), None), make_job('gpt2', 1), {hang})"
    code = f"from starts import *; from autotune.knobs.config import Config; {call}"
    env = {name: value for name, value in os.environ.items() if name != "AUTOTUNE_TE_STANDIN"}
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(starts.__file__).parent, env=env) as driver:
        tree = psutil.Process(driver.pid)
        wait_until(lambda: len(tree.children(recursive=True)) == 2, "the server and its rank")
        server_and_rank = tree.children(recursive=True)
        driver.kill()
    assert psutil.wait_procs(server_and_rank, timeout=20)[1] == []


@on_megatron
def test_a_value_without_a_stand_in_is_left_out_and_named(starter):
    job = make_job("mixtral-8x7b", 8)
    outcome = starts.start(starter, job, Config(**ROUTED, moe_router_fusion=True, attention_backend="flash"))
    assert outcome.status == "started"
    assert str(outcome).endswith("It ran without moe_router_fusion=true and attention_backend=flash.")


@on_megatron
@pytest.mark.extended
def test_a_users_script_starts_the_winner_and_can_refuse_it(tmp_path, monkeypatch, checking):
    project = copy_project(tmp_path)
    monkeypatch.chdir(project)
    monkeypatch.setenv("LARGEST_MICRO_BATCH", "2")
    (space := tmp_path / "space.yaml").write_text("others: baseline\nknobs:\n  micro_batch_size: [1, 2, 4]\n")
    before = contents(project)
    best = autotune.tune(command=["bash", "train.sh"], backend="predict", space=space, out=tmp_path / "study")
    refused, started = load_study(tmp_path / "study").recommendation.starts
    assert (refused.blamed, best.config.micro_batch_size) == ("micro_batch_size", 2)
    assert "This script takes no micro batch of 4" in refused.reason
    assert started.status == "started" and started.where.startswith("your script")
    assert contents(project) == before


@on_megatron
@pytest.mark.extended
def test_a_trace_keeps_overlap_block_scaling_and_fsdp(checking):
    fix = OVERLAP | {"use_megatron_fsdp": True, "fp8_param_gather": True}
    flags = ["--model=llama3-1b", "--gpus=8", "--gpu-type=b200", "--precision=mxfp8", "--json"]
    flags += [f"--fix={name}={value}" for name, value in fix.items()]
    command = [sys.executable, "-m", "autotune", "predict", *flags]
    predicted, traced = (json.loads(subprocess.check_output(command + more)) for more in ([], ["--trace"]))
    assert traced["evidence"] == "traced"
    assert traced["peak_allocated_gib"] == pytest.approx(predicted["peak_allocated_gib"], rel=0.1)
