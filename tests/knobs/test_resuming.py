"""Each knob's `resumes`, tried on real CPU ranks: a checkpoint saved one way resumes the other way."""

from typing import NamedTuple

import pytest
from own_script import needs_training
from resume_runs import LAST, SAVED_AT, difference, forked_runs
from support import needs_te_standin, tiny_job

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.checkpoints import EVERY_FORMAT, KNOWN_FORMATS
from autotune.knobs.config import KNOBS, Config
from autotune.models.presets import LLAMA
from autotune.records.resume import Checkpoint
from autotune.space.rules import violations
from autotune.trainers.read_checkpoint import View, find_checkpoint
from autotune.trainers.registry import DEFAULT

SHAPE = LLAMA | {"seq_length": 32, "global_batch_size": 4, "ffn_hidden_size": 128, "vocab_size": 256}
DENSE, DEEP = tiny_job(**SHAPE, num_layers=2), tiny_job(**SHAPE, num_layers=4)
_EXPERTS = {"num_moe_experts": 4, "moe_ffn_hidden_size": 64, "moe_shared_expert_intermediate_size": 64}
# Every token goes to every expert, so that rounding cannot change a token's route.
MOE = tiny_job(**SHAPE, num_layers=2, moe=_EXPERTS | {"moe_router_topk": 4, "moe_aux_loss_coeff": 0.0})

FSDP_FORMATS = {"fsdp_dtensor"}
PLAIN = Config()
TENSOR = Config(tensor_model_parallel_size=2)
CONTEXT = Config(context_parallel_size=2)
PIPELINE = Config(pipeline_model_parallel_size=2)
INTERLEAVED = PIPELINE.but(virtual_pipeline_model_parallel_size=2)
OVERLAPPED = Config(overlap_grad_reduce=True)
BUCKETED = OVERLAPPED.but(bucket_size=20_000)
AWARE = Config(use_precision_aware_optimizer=True)
ALLTOALL = Config(moe_token_dispatcher_type="alltoall")
SPREAD = ALLTOALL.but(expert_model_parallel_size=2)
GROUPED = SPREAD.but(moe_grouped_gemm=True)


class Case(NamedTuple):
    job: Job
    one: Config
    other: Config
    fsdp_gpus: int | None = 2  # None where Megatron-FSDP cannot be combined with the knobs that change

    @property
    def formats(self):
        """Returns the formats in which all its knobs may change. A whole load covers one of weights."""
        saved = Checkpoint(format="unknown", folder="", config=self.one, optimizer=self.job.optimizer)
        formats = {f for f in KNOWN_FORMATS if not saved.but(format=f).broken_by(self.job, self.other)}
        return formats if self.fsdp_gpus else formats - FSDP_FORMATS

    @property
    def formats_to_run(self):
        if self.job.optimizer == "muon":  # Megatron-LM saves its state in no other
            return ["torch_dist"]
        whole = {format.split()[0] for format in self.formats if not format.endswith("weights")}
        runs = [f for f in sorted(self.formats) if not (f.endswith("weights") and f.split()[0] in whole)]
        # Without the distributed optimizer, torch_dist is reshardable too, but other code writes it.
        changed = self.other.changes(self.one)
        reshards = any("torch_dist" not in KNOBS[name].resumes for name in changed)
        legal = not any(violations(self.job, Software(), c.but(**UNSHARDED)) for c in (self.one, self.other))
        legal &= self.one.expert_model_parallel_size == 1  # or the format counts as unknown
        return runs + ["unsharded"] * ("torch_dist reshardable" in runs and reshards and legal)


UNSHARDED = {"use_distributed_optimizer": False}
FSDP = {"use_megatron_fsdp": True}
CASES = {
    "micro batch, full recompute and kernels": Case(
        DENSE,
        PLAIN,
        Config(
            micro_batch_size=2,
            recompute_granularity="full",
            recompute_method="uniform",
            recompute_num_layers=1,
            cross_entropy_loss_fusion=True,
            attention_backend="unfused",
            apply_rope_fusion=False,
            bias_dropout_fusion=False,
            masked_softmax_fusion=False,
            attention_softmax_in_fp32=True,
            create_attention_mask_in_dataloader=True,
        ),
    ),
    "selective recompute and offload": Case(
        DENSE,
        PLAIN,
        Config(
            recompute_granularity="selective",
            recompute_modules=("mlp",),
            fine_grained_activation_offloading=True,
            offload_modules=("attn_proj", "core_attn"),
            calculate_per_token_loss=True,
        ),
    ),
    "offload of layers": Case(DENSE, PLAIN, Config(cpu_offloading_num_layers=1, deterministic_mode=True)),
    "tensor size": Case(DENSE, PLAIN, TENSOR, fsdp_gpus=4),
    "sequence parallelism": Case(DENSE, TENSOR, TENSOR.but(sequence_parallel=True), fsdp_gpus=4),
    "context size": Case(DENSE, PLAIN, CONTEXT),
    "buckets": Case(DENSE, PLAIN, BUCKETED),
    "parameter gather": Case(DENSE, BUCKETED, BUCKETED.but(overlap_param_gather=True)),
    "gradients' type": Case(DENSE, PLAIN, Config(grad_reduce_in_fp32=False)),
    "interleaved pipeline": Case(DEEP, PLAIN, INTERLEAVED, None),
    "pipeline layout": Case(DEEP, PLAIN, PIPELINE.but(pipeline_model_parallel_layout="Et|tttL"), None),
    "uneven stages": Case(
        DEEP,
        PIPELINE.but(num_layers_in_first_pipeline_stage=3, num_layers_in_last_pipeline_stage=1),
        PIPELINE.but(account_for_embedding_in_pipeline_split=True, account_for_loss_in_pipeline_split=True),
        None,
    ),
    "pipeline schedule": Case(
        DEEP,
        INTERLEAVED,
        INTERLEAVED.but(microbatch_group_size_per_vp_stage=4, overlap_p2p_comm_warmup_flush=True),
        None,
    ),
    "distributed optimizer": Case(DENSE, PLAIN, Config(**UNSHARDED), None),
    "precision-aware optimizer": Case(DENSE, PLAIN, AWARE),
    "optimizer offload": Case(
        DENSE,
        AWARE,
        AWARE.but(
            optimizer_cpu_offload=True, optimizer_offload_fraction=0.5, overlap_cpu_optimizer_d2h_h2d=True
        ),
        None,
    ),
    "optimizer's types": Case(
        DENSE, AWARE, AWARE.but(main_params_dtype="fp16", exp_avg_dtype="bf16", exp_avg_sq_dtype="bf16")
    ),
    "optimizer instances": Case(DENSE, PLAIN, Config(num_distributed_optimizer_instances=2), None),
    "averaging": Case(DENSE, PLAIN, Config(average_in_collective=True), None),
    "Muon's batch": Case(DENSE.but(optimizer="muon"), PLAIN, Config(muon_ns_batch_size=2), None),
    "spreading the experts": Case(MOE, ALLTOALL, SPREAD),
    "splitting the experts": Case(MOE, ALLTOALL, ALLTOALL.but(expert_tensor_parallel_size=2)),
    "expert size": Case(MOE.but(gpus=4), SPREAD, SPREAD.but(expert_model_parallel_size=4), 4),
    "experts under another layout": Case(
        MOE.but(gpus=4, model=MOE.model.but(moe=MOE.model.moe.but(moe_layer_freq=(0, 1)))),
        SPREAD.but(tensor_model_parallel_size=2, sequence_parallel=True),
        SPREAD.but(pipeline_model_parallel_size=2),
        None,
    ),
    "expert tensor size": Case(MOE.but(gpus=4), SPREAD, SPREAD.but(expert_tensor_parallel_size=2)),
    "grouped experts": Case(MOE, SPREAD, GROUPED),
    "dispatcher": Case(
        MOE, SPREAD.but(moe_token_dispatcher_type="allgather"), SPREAD.but(moe_shared_expert_overlap=True)
    ),
    "expert overlap": Case(
        MOE, GROUPED, GROUPED.but(overlap_moe_expert_parallel_comm=True, delay_wgrad_compute=True)
    ),
}
# These need a GPU, more ranks or another model than a test has. In the source of megatron-core 0.16.1 and
# 0.20.1, each picks a kernel, a collective or a schedule, and none adds, renames or reshapes a saved tensor.
BY_SOURCE = {
    *("tp_comm_overlap", "cp_comm_type", "hierarchical_context_parallel_sizes", "overlap_p2p_comm"),
    *("defer_embedding_wgrad_compute", "wgrad_deferral_limit", "gradient_accumulation_fusion"),
    *("cross_entropy_fusion_impl", "moe_permute_fusion", "moe_router_fusion", "moe_flex_dispatcher_backend"),
    *("moe_router_padding_for_quantization", "moe_expert_rank_capacity_factor", "moe_paged_stash"),
    "use_fused_weighted_squared_relu",
}
SAVE_FLAGS = {
    "torch": ("--ckpt-format", "torch"),
    "torch weights": ("--ckpt-format", "torch"),
    "torch_dist reshardable": ("--dist-ckpt-optim-fully-reshardable",),
}


def on_ranks(test):
    return needs_training(needs_te_standin(test))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with forked_runs(tmp_path_factory.mktemp("resuming")) as runs:
        yield runs


def resumed(runs, format, job, saving, loading, loading_job=None):
    """Returns how the resumed run differs from the one that stayed with the saving config."""
    flags = SAVE_FLAGS.get(format, ())
    saved = expected = runs.save(job, saving, *flags)
    if format.endswith("weights"):
        flags += ("--no-load-optim",)
        expected = runs.resume(saved, job, saving, *flags)
    assert len(expected["steps"]) >= LAST - SAVED_AT > 1
    return difference(runs.resume(saved, loading_job or job, loading, *flags), expected)


@pytest.mark.parametrize("name", KNOBS)
def test_every_format_that_a_knob_declares_has_a_case(name):
    cases = [case for case in CASES.values() if name in case.other.changes(case.one)]
    if name in BY_SOURCE:
        assert KNOBS[name].resumes == EVERY_FORMAT and not cases
        return
    declared = KNOBS[name].resumes & KNOWN_FORMATS
    if cases and not any(case.fsdp_gpus for case in cases):
        declared -= FSDP_FORMATS
    assert declared <= set().union(*(case.formats for case in cases))


@pytest.mark.extended
@on_ranks
@pytest.mark.parametrize(
    ("name", "format"), [(name, format) for name, case in CASES.items() for format in case.formats_to_run]
)
def test_a_checkpoint_resumes_with_the_same_losses_in_both_directions(runs, name, format):
    job, one, other, fsdp_gpus = CASES[name]
    if format in FSDP_FORMATS:
        job, one, other = job.but(gpus=fsdp_gpus), one.but(**FSDP), other.but(**FSDP)
    elif format == "unsharded":
        one, other = one.but(**UNSHARDED), other.but(**UNSHARDED)
    assert resumed(runs, format, job, one, other) == ""
    assert resumed(runs, format, job, other, one) == ""


@pytest.mark.extended
@on_ranks
@pytest.mark.parametrize("format", ["torch", "torch_dist", "torch_dist reshardable", "fsdp_dtensor"])
def test_every_format_resumes_on_another_number_of_gpus(runs, format):
    config, larger = BUCKETED.but(**FSDP) if format in FSDP_FORMATS else BUCKETED, DENSE.but(gpus=4)
    assert resumed(runs, format, DENSE, config, config, larger) == ""
    assert resumed(runs, format, larger, config, config, DENSE) == ""


@pytest.mark.extended
@on_ranks
def test_a_tensor_size_that_pads_the_vocabulary_further_changes_the_losses(runs):
    job = DENSE.but(model=DENSE.model.but(vocab_size=384))
    assert "It went" in resumed(runs, "torch_dist reshardable", job, PLAIN, TENSOR)


@pytest.mark.extended
@on_ranks
def test_experts_cannot_gain_an_optimizer_of_their_own(runs):
    assert "Expected 2 entries" in resumed(runs, "torch_dist reshardable", MOE, ALLTOALL, SPREAD)


@on_ranks
def test_other_buckets_do_not_load_and_a_dropped_precision_aware_optimizer_loads_garbage(runs):
    assert "Global shape mismatch" in resumed(runs, "torch_dist", DENSE, PLAIN, BUCKETED)
    saved = runs.save(DENSE, AWARE)
    ruined = runs.resume(saved, DENSE, PLAIN)
    assert ruined["steps"][0] == saved["steps"][SAVED_AT] and difference(ruined, saved)


def format_on_disk(folder):
    found = find_checkpoint({"load": str(folder)}, PLAIN, 2, View())
    assert found.inspected
    return found.format


@on_ranks
@pytest.mark.parametrize("format", ["torch_dist", pytest.param("torch", marks=pytest.mark.extended)])
def test_the_advice_on_saving_again_frees_the_layout(runs, format):
    flags = SAVE_FLAGS.get(format, ())
    saved = runs.save(DENSE, PLAIN, *flags)
    assert format_on_disk(saved["folder"] / "saved") == format
    recipe = DEFAULT.resave_options[format].replace("NEW_FOLDER", "{}/saved").split()
    again = runs.resume(saved, DENSE, PLAIN, *flags, *recipe)
    assert format_on_disk(again["folder"] / "saved") == "torch_dist reshardable"
    freed = runs.resume(again, DENSE, TENSOR.but(overlap_grad_reduce=True, bucket_size=20_000))
    assert difference(freed | {"steps": again["steps"] + freed["steps"]}, saved) == ""


@pytest.mark.extended
@on_ranks
def test_the_advice_on_converting_weights_frees_the_layout(runs):
    flags = (*SAVE_FLAGS["torch"], "--no-load-optim")
    saved = runs.save(DENSE, PLAIN, *SAVE_FLAGS["torch"])
    recipe = DEFAULT.resave_options["torch weights"].replace("NEW_FOLDER", "{}").split()
    converted = runs.resume(saved, DENSE, PLAIN, *flags, *recipe)["folder"] / "torch_dist"
    freed = runs.run(DENSE, TENSOR, "--no-load-optim", "--load", str(converted))
    assert difference(freed, runs.resume(saved, DENSE, PLAIN, *flags)) == ""
