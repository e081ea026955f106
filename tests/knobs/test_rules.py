"""The combinations that Megatron's parser accepts, and that then fail or are switched off."""

import pytest
import yaml
from export_cases import best_of
from support import in_process

from autotune.cluster.resources import Resources
from autotune.job.loading import load_model, make_job
from autotune.job.lora import Lora
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.records.best import parse_best, to_yaml
from autotune.space.legal import first_outside, legal_configs
from autotune.space.rules import release_held, violations
from autotune.space.space import load_space
from autotune.trainers.export import export
from autotune.trainers.registry import adapter_of


def job_of(name, gpus=8, **settings):
    return make_job(load_model(name), gpus, **{"global_batch_size": 256} | settings)


def on_blackwell(precision, seq_length, name="llama3-8b"):
    return job_of(name, gpu_type="b200", precision=precision, seq_length=seq_length)


LLAMA, MIXTRAL = job_of("llama3-8b"), job_of("mixtral-8x7b")
DEEPSEEK = job_of("deepseek-v3", 256)
SP = Config(tensor_model_parallel_size=2, sequence_parallel=True)
OVERLAP = SP.but(tp_comm_overlap=True)
EXPERTS = OVERLAP.but(
    expert_model_parallel_size=4, moe_token_dispatcher_type="alltoall", overlap_moe_expert_parallel_comm=True
)
FLEX = Config(expert_model_parallel_size=256, moe_token_dispatcher_type="flex")
GROUPED = Config(moe_grouped_gemm=True, moe_token_dispatcher_type="alltoall")
SHARED_OVERLAP = GROUPED.but(moe_shared_expert_overlap=True)


def offloading(*modules, **knobs):
    return GROUPED.but(fine_grained_activation_offloading=True, offload_modules=modules, **knobs)


# A job, a config that it cannot run, the nearest one that it can, and a part of the reason.
CASES = {
    "latent": (DEEPSEEK.but(model=DEEPSEEK.model.but(mtp_num_layers=0)), OVERLAP, SP, "latent attention"),
    "mtp": (LLAMA.but(model=LLAMA.model.but(mtp_num_layers=1)), OVERLAP, SP, "multi-token"),
    "delayed gradients": (MIXTRAL, EXPERTS.but(delay_wgrad_compute=True), EXPERTS, "tp_comm_bulk_wgrad"),
    "blockwise": (job_of("llama3-8b", precision="fp8-blockwise"), OVERLAP, SP, "cannot hold"),
    "nvfp4": (on_blackwell("nvfp4", 4096), OVERLAP, SP, "cannot hold"),
    "mxfp8 buffers": (on_blackwell("mxfp8", 128), OVERLAP, OVERLAP.but(micro_batch_size=2), "128 tokens"),
    "fp8 tokens": (on_blackwell("fp8", 1000), Config(), Config(micro_batch_size=2), "16 tokens"),
    "mxfp8 tokens": (on_blackwell("mxfp8", 48), Config(), Config(micro_batch_size=2), "multiple of 32"),
    "context": (on_blackwell("fp8", 2064), Config(context_parallel_size=2), Config(), "16 tokens"),
    "fp8 shard": (on_blackwell("fp8", 16), SP.but(tensor_model_parallel_size=4), SP, "8 tokens in fp8"),
    "mxfp8 shard": (on_blackwell("mxfp8", 96), SP, SP.but(sequence_parallel=False), "32 in mxfp8"),
    "width": (
        on_blackwell("mxfp8", 4096, "qwen2.5-72b"),
        Config(tensor_model_parallel_size=8),
        Config(tensor_model_parallel_size=4),
        "MLP's width",
    ),
    "expert's width": (
        on_blackwell("mxfp8", 4096, "qwen3-30b-a3b"),
        Config(expert_tensor_parallel_size=16),
        Config(expert_tensor_parallel_size=8),
        "expert's width",
    ),
    "deepep": (DEEPSEEK, FLEX, FLEX.but(moe_flex_dispatcher_backend="hybridep"), "144, 160"),
    "local": (LLAMA, SP.but(transformer_impl="local"), SP, "local layers"),
    "ungrouped offload": (
        MIXTRAL,
        offloading("moe_act", moe_grouped_gemm=False),
        offloading("moe_act"),
        "only under moe_grouped_gemm",
    ),
    "muon and biases": (
        job_of("gpt-oss-20b", optimizer="muon"),
        GROUPED.but(expert_model_parallel_size=2),
        GROUPED,
        "Under Muon",
    ),
    "shared adapters": (
        job_of("qwen3-next-80b-a3b", lora=Lora(rank=16)),
        SHARED_OVERLAP.but(**SP.changes()),
        SHARED_OVERLAP,
        "once for each rank",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_illegal_but_a_stored_one_is_exported_with_a_warning(name):
    job, broken, nearest, reason = CASES[name]
    job = job.but(gpus=max(job.gpus, 16))
    assert reason in " ".join(violations(job, Software(), broken))
    assert violations(job, Software(), nearest) == []
    assert reason in " ".join(export(best_of(job, broken), "bridge").warnings)


@pytest.mark.parametrize("name", ["latent", "mtp", "delayed gradients", "blockwise", "nvfp4"])
def test_a_users_baseline_runs_without_the_overlap_that_cannot_work(name):
    job, broken, nearest, reason = CASES[name]
    baseline, why = release_held(job, Software(), broken)
    assert baseline == nearest
    assert reason in " ".join(why.values())


def test_a_users_own_run_is_predicted_and_tuned_with_a_note(tmp_path):
    job, broken, _, reason = CASES["blockwise"]
    (script := tmp_path / "run.sh").write_text(export(best_of(job, broken), "megatron-lm").text)
    done = in_process("predict", "--from", script)
    assert done.returncode == 0
    assert reason in done.stderr
    assert "tp-overlap" not in done.stdout


@pytest.mark.parametrize(
    ("layers", "stages", "chunks", "legal"),
    [
        (4, 1, None, False),  # Every fourth layer has attention.
        (8, 1, None, True),
        (8, 2, None, False),
        (16, 2, None, True),
        (16, 2, 2, False),
        (32, 2, 2, True),
    ],
)
def test_offload_counts_only_the_layers_that_have_its_modules(layers, stages, chunks, legal):
    job = job_of("qwen3-next-80b-a3b")
    job = job.but(model=job.model.with_layers(range(layers)))
    pipeline = {"pipeline_model_parallel_size": stages, "virtual_pipeline_model_parallel_size": chunks}
    assert (not violations(job, Software(), offloading("attn_proj", "core_attn", **pipeline))) == legal
    assert not violations(job, Software(), offloading("core_attn", **pipeline))


def test_sparse_attention_that_rotates_is_refused_in_fp16(tmp_path):
    job = ["--model", "deepseek-v3.2", "--gpus", 1024, "--precision", "fp16"]
    done = in_process(*job, "--backend", "predict", cwd=tmp_path)
    assert done.returncode == 2
    assert "needs bf16" in done.stderr


@pytest.mark.parametrize(
    ("job", "config"),
    [
        (LLAMA, Config(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=5)),
        (MIXTRAL, Config(moe_token_dispatcher_type="flex", moe_flex_dispatcher_backend="hybridep")),
    ],
)
def test_what_only_recent_releases_run_is_not_proposed_but_is_accepted_from_the_user(job, config):
    assert "recent releases" in violations(job, Software(), config)[0]
    assert not violations(job, Software(), config, lenient=True)


def test_local_layers_take_sequence_parallelism_with_apexs_layer_norm():
    job, config = job_of("gpt2"), SP.but(transformer_impl="local")
    assert not violations(job, Software(), config)
    assert violations(job, Software(gradient_accumulation_fusion=False), config)


@pytest.mark.parametrize("more", [(), ("--fix", "micro_batch_size=4")])
def test_a_job_with_no_legal_number_of_tokens_is_refused(tmp_path, more):
    job = ["--model", "gpt2", "--gpus", 1, "--precision", "fp8", "--seq-length", 63, "--global-batch-size", 4]
    done = in_process(*job, *more, "--backend", "predict", cwd=tmp_path)
    assert done.returncode == 2
    assert "sequence of 63 must be a multiple of 16 tokens" in done.stderr


def test_a_layout_that_no_flex_backend_serves_keeps_the_all_to_all():
    sizes = {"expert_model_parallel_size": 256, "tensor_model_parallel_size": 1, "context_parallel_size": 1}
    found = legal_configs(DEEPSEEK, Software(hybrid_ep=False), load_space("default").fix(sizes))
    assert found.passes.table.equals("moe_token_dispatcher_type", "alltoall").all()
    hybrid = FLEX.but(moe_flex_dispatcher_backend="hybridep")
    assert "build of DeepEP" in violations(DEEPSEEK, Software(hybrid_ep=False), hybrid)[0]


def test_deep_ep_alone_does_not_bring_hybrid_ep():
    versions = {"transformer-engine": "2.16.1", "deep-ep": "1.2.1"}
    software = Resources(backend="cuda", gpu=LLAMA.gpu, versions=versions).software
    assert (software.deep_ep, software.hybrid_ep) == (True, False)


def with_megatron(release):
    versions = {"transformer-engine": "2.16.1", "deep-ep": "1.2.1", "megatron-core": release}
    return Resources(backend="cuda", gpu=LLAMA.gpu, versions=versions, fusion=True).software


NEXT = job_of("qwen3-next-80b-a3b")
SELECTIVE = GROUPED.but(recompute_granularity="selective")
# A job, a config, the last release that cannot run it, and the next one.
BY_RELEASE = {
    "shared overlap": (
        DEEPSEEK,
        FLEX.but(expert_model_parallel_size=64, moe_shared_expert_overlap=True),
        *("0.17.1", "0.18.0rc0"),
    ),
    "expert overlap": (
        DEEPSEEK,
        GROUPED.but(expert_model_parallel_size=8, overlap_moe_expert_parallel_comm=True),
        *("0.17.1", "0.18.2"),
    ),
    "full recompute": (
        DEEPSEEK,
        Config(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1),
        *("0.18.2", "0.19.2"),
    ),
    "query groups": (job_of("qwen3-30b-a3b"), SP.but(tensor_model_parallel_size=8), "0.15.3", "0.16.1"),
    "frozen first norm": (
        job_of("deepseek-v3", lora=Lora(rank=16)),
        SELECTIVE.but(recompute_modules=("layernorm",)),
        *("0.19.2", "0.20.1"),
    ),
    "offload": (MIXTRAL, offloading("moe_act"), "0.15.3", "0.16.1"),
    "fp4 weights": (on_blackwell("nvfp4", 4096), Config(fp4_param_gather=True), "0.16.1", "0.17.1"),
    "DeltaNet's context": (NEXT, Config(context_parallel_size=2), "0.18.2", "0.19.2"),
    "DeltaNet's norm": (NEXT, SELECTIVE.but(recompute_modules=("gdn_norm_out",)), "0.18.2", "0.19.2"),
    "packed DeltaNet": (job_of("qwen3-next-80b-a3b", packed=True), Config(), "0.17.1", "0.18.2"),
    "hybrid's MLP": (
        job_of("nemotron-h-8b", precision="fp8"),
        Config(recompute_granularity="selective", recompute_modules=("mlp",)),
        *("0.19.2", "0.20.1"),
    ),
}


@pytest.mark.parametrize(("job", "config", "before", "since"), BY_RELEASE.values(), ids=BY_RELEASE)
def test_the_rules_follow_the_installed_release(job, config, before, since):
    assert "megatron-core 0." in violations(job, with_megatron(before), config)[0]
    assert not violations(job, with_megatron(before), config, lenient=True)
    assert not violations(job, with_megatron(since), config)
    assert not violations(job, with_megatron("unknown"), config)


@pytest.mark.parametrize(("release", "searched"), [("0.17.1", False), ("0.18.0", True)])
def test_fsdp_is_searched_only_where_it_runs(release, searched):
    config = Config(use_megatron_fsdp=True, overlap_grad_reduce=True, overlap_param_gather=True)
    outside = first_outside(LLAMA, with_megatron(release), load_space("default"), None, config)
    assert (outside != "use_megatron_fsdp") == searched


@pytest.mark.parametrize(("release", "flag"), [("0.17.1", "scope"), ("0.18.2", "modules")])
def test_an_export_names_a_graphs_modules_as_the_installed_release_does(release, flag):
    config = Config(cuda_graph_impl="transformer_engine", cuda_graph_modules=("attn", "moe_router"))
    best = parse_best(yaml.safe_load(to_yaml(best_of(MIXTRAL, config, software=with_megatron(release)))), "")
    text = export(best, "megatron-lm").text
    assert f"--cuda-graph-{flag} attn moe_router" in text
    assert adapter_of("megatron-lm").read(text, MIXTRAL) == config
