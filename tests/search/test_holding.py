"""A study of the user's own run holds the knobs that their checkpoint, or their experts' capacity, needs."""

import pytest
import yaml
from support import in_process

from autotune import load_best
from autotune.errors import InputError
from autotune.job.software import plain_torch
from autotune.knobs.config import KNOBS, Config
from autotune.options import Options
from autotune.planning.plan import make_plan
from autotune.records.best import Best
from autotune.report import wording
from autotune.request import resolve
from autotune.search.problem import prepare
from autotune.storage.choose import choose
from autotune.study.plan import plan_study
from autotune.study.recommendation import predicted_point
from autotune.study.run import run_study
from autotune.study.trust import require_formulas
from autotune.trainers.export import export
from autotune.trainers.resume_notes import holding_notes

MODEL = (
    "pretrain_gpt.py --num-layers 16 --hidden-size 2048 --num-attention-heads 16 --vocab-size 32768 --bf16 "
    "--seq-length 2048 --max-position-embeddings 2048 --global-batch-size 256 --micro-batch-size 1 "
    "--position-embedding-type rope --disable-bias-linear"
)
KNOB_FLAGS = (
    "--tensor-model-parallel-size 2 --use-distributed-optimizer --use-precision-aware-optimizer "
    "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
)
LOAD = "--load $CHECKPOINTS"
EXPERTS = "--num-experts 8 --moe-ffn-hidden-size 1024 --sequence-parallel"
BY_BUCKET = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "bucket_size", "overlap_grad_reduce"),
    *("use_distributed_optimizer", "use_precision_aware_optimizer", "optimizer_cpu_offload"),
    "use_megatron_fsdp",
)


@pytest.fixture
def options(tmp_path):
    def write(extra=LOAD, knobs=KNOB_FLAGS, ran_on=8, gpus=None, **more):
        launcher = f"torchrun --nnodes {ran_on // 8} --nproc-per-node 8"
        (tmp_path / "run.sh").write_text(f"{launcher} {MODEL} {knobs} {extra}\n")
        place = {"from_file": tmp_path / "run.sh", "out": tmp_path / "study", "backend": "predict"}
        return Options(gpus=gpus, **place | more)

    return write


def varied(plan):
    """The knobs in which any candidate differs from the user's config."""
    table, own = plan.candidates.table, plan.request.users_config
    return {name for name in KNOBS if not table.equals(name, getattr(own, name)).all()}


def test_every_answer_keeps_what_the_checkpoint_needs_and_says_so(options, tmp_path):
    study = run_study(plan_study(options()))
    answer, own = study.recommendation, study.recommendation.baseline.config
    assert answer.gain > 0.1 and answer.runner_up
    for point in (*study.points, *study.by_budget, *answer.named.values()):
        assert not point.config.changes(own).keys() & set(BY_BUCKET)
    exported = export(load_best(tmp_path / "study"), "megatron-lm")
    assert "--micro-batch-size" in exported.diff and "optimizer" not in exported.diff
    assert not any("DO NOT" in warning for warning in exported.warnings)

    assert study.setup.resume.as_new_run.speed >= study.setup.resume.if_resaved.speed > 0.02
    for name in ("best.yaml", "megatron-lm.sh", "report.html"):
        text = " ".join((tmp_path / "study" / name).read_text().replace("\n#", " ").split())
        assert "tensor_model_parallel_size=2" in text and "--new-run frees them. That is predicted" in text
        assert "--dist-ckpt-optim-fully-reshardable --exit-interval 1" in text


@pytest.mark.parametrize(
    ("extra", "free", "held"),
    [
        ("", {"tensor_model_parallel_size", "use_precision_aware_optimizer"}, set()),
        ("--save $OUT", {"tensor_model_parallel_size", "use_precision_aware_optimizer"}, set()),
        (
            f"{LOAD} --dist-ckpt-optim-fully-reshardable",
            {"tensor_model_parallel_size", "overlap_grad_reduce"},
            {"use_precision_aware_optimizer", "use_megatron_fsdp"},
        ),
        (
            f"{LOAD} --finetune",
            {"tensor_model_parallel_size", "use_precision_aware_optimizer"},
            {"use_megatron_fsdp"},
        ),
        (
            f"{LOAD} --no-load-optim --ckpt-format torch",
            {"use_precision_aware_optimizer"},
            {"tensor_model_parallel_size", "pipeline_model_parallel_size"},
        ),
        (f"{LOAD} --ckpt-format zarr", {"micro_batch_size"}, set(BY_BUCKET)),
    ],
)
def test_the_format_decides_what_is_free(options, extra, free, held):
    names = varied(plan_study(options(extra)))
    assert free <= names and not held & names


@pytest.mark.parametrize("flags", ["", "--muon-tp-mode layer_sharded --muon-no-split-qkv"])
def test_muons_batch_size_is_searched_only_where_that_keeps_the_update(options, flags):
    plan = plan_study(options(f"--optimizer muon {flags}", new_run=True))
    assert ("muon_ns_batch_size" in varied(plan)) == bool(flags)


def test_new_run_frees_every_knob(options):
    freed, never_held = plan_study(options(new_run=True)), plan_study(options(""))
    assert "Use the answer from your run's first step" in holding_notes(freed.setup)[0]
    assert freed.setup.candidates == never_held.setup.candidates and not freed.setup.resume.held


def test_a_tensor_size_may_not_change_the_padded_vocabulary(options):
    plan = plan_study(options(f"{LOAD} --finetune --vocab-size {250 * 128}"))
    assert set(plan.candidates.table.tp) == {1, 2}


def test_reshardable_experts_stay_spread_or_stay_together(options):
    extra = f"{LOAD} {EXPERTS} --dist-ckpt-optim-fully-reshardable"
    spread = plan_study(options(f"{extra} --expert-model-parallel-size 2")).candidates.table
    assert set(spread.ep) == {2, 4, 8}
    together = plan_study(options(extra)).candidates.table
    assert set(together.ep) == {1} and (together.expert_tp == together.tp).all()


def test_more_gpus_keep_the_bucket_size_that_was_the_default(options, tmp_path):
    knobs = "--use-distributed-optimizer --overlap-grad-reduce"
    study = run_study(plan_study(options(knobs=knobs, ran_on=64, gpus=128)))
    assert {point.config.bucket_size for point in study.points} == {64_000_000}
    exported = export(load_best(tmp_path / "study"), "megatron-lm")
    assert "+ --ddp-bucket-size 64000000" in exported.diff and "DO NOT" not in exported.text


def test_a_number_of_buckets_is_not_respelled_as_a_size(options, tmp_path):
    run_study(plan_study(options(f"{LOAD} --overlap-grad-reduce --ddp-num-buckets 7")))
    assert "bucket" not in export(load_best(tmp_path / "study"), "megatron-lm").diff


def test_a_layout_that_comes_from_the_checkpoint_stays_there(options, tmp_path):
    run_study(plan_study(options(f"{LOAD} --use-checkpoint-args --use-mp-args-from-checkpoint-args")))
    diff = export(load_best(tmp_path / "study"), "megatron-lm").diff
    assert "checkpoint-args" not in diff and "model-parallel" not in diff


def test_fix_holds_with_a_warning_that_goes_wherever_the_config_goes(options, tmp_path):
    study = run_study(plan_study(options(fix=["use_precision_aware_optimizer=false"])))
    winner = study.recommendation.winner.config
    assert not winner.use_precision_aware_optimizer and winner.tensor_model_parallel_size == 2
    best = load_best(tmp_path / "study")
    other = choose(tmp_path / "study", "1", None)[0]
    said = [wording.caveats(study), best.warnings, export(best, "bridge").warnings]
    for warnings in (*said, export(other, "megatron-lm").warnings):
        (warning,) = [each for each in warnings if "will not resume" in each]
        assert "changes use_precision_aware_optimizer." in warning


@pytest.mark.parametrize("fix", ["pp=1", "tp=8", "sequence_parallel=false"])
def test_what_a_fix_makes_illegal_gives_way(options, fix):
    knobs = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2"
    plan = plan_study(options(knobs=f"{KNOB_FLAGS} {knobs}", fix=[fix]))
    assert plan.candidates.fits.any() and "use_precision_aware_optimizer" not in varied(plan)


def test_gpus_that_the_checkpoints_layout_does_not_divide_are_refused_with_the_way_out(options):
    with pytest.raises(InputError, match=r"tensor_model_parallel_size.*pass --new-run"):
        plan_study(options(gpus=1))


def test_muon_is_not_moved_to_the_distributed_optimizer_under_a_checkpoint(options):
    with pytest.raises(InputError, match=r"Batched Muon needs the distributed optimizer.*pass --new-run"):
        plan_study(options(knobs="--optimizer muon"))
    assert plan_study(options(knobs="--optimizer muon --finetune")).candidates.fits.any()


def test_a_held_knob_that_trials_cannot_run_leaves_them_and_stays_in_the_export(options):
    asked = options(f"{LOAD} --context-parallel-size 2")
    request = resolve(asked).drop_unsupported_knobs(plain_torch("cpu"))
    problem = prepare(request)
    assert set(problem.candidates.table.cp) == {1} and request.baseline == problem.setup.saved_under
    assert problem.setup.resume.held["tensor_model_parallel_size"] == "2"
    faster = predicted_point(problem.setup, request.baseline.but(micro_batch_size=2))
    exported = export(Best.of(problem.setup, faster), "megatron-lm")
    assert exported.diff == "- --micro-batch-size 1\n+ --micro-batch-size 2" and "DO NOT" not in exported.text


@pytest.mark.parametrize(
    ("flag", "change"), [({"precision": "fp8"}, "the precision"), ({"optimizer": "muon"}, "the optimizer")]
)
def test_a_job_with_other_optimizer_state_gets_the_warning(options, flag, change):
    knobs = KNOB_FLAGS if "precision" in flag else "--use-distributed-optimizer"
    study = run_study(plan_study(options(knobs=knobs, **flag)))
    assert f"which changes {change}. The checkpoint will not resume" in wording.caveats(study)[0]


def test_where_nothing_fits_the_advice_names_a_new_run(options):
    study = run_study(plan_study(options(memory_budget="6GiB", knobs="--use-distributed-optimizer")))
    assert study.recommendation.winner is None
    assert any("fit with --new-run" in line for line in study.recommendation.advice)


def test_a_plan_is_for_a_new_run_and_says_so(options):
    asked = options()
    plans = (make_plan(each, vet=require_formulas, sizes=[8]) for each in (asked, options("")))
    (held,), (free,) = (plan.options for plan in plans)
    assert held.config == free.config
    said = in_process("plan", "--from", options().from_file, "--gpus", "8")
    assert "These configs are for a new run" in said.stdout, said.stderr


def test_an_answer_from_before_checkpoints_were_heeded_warns_in_every_export(options, tmp_path):
    run_study(plan_study(options(new_run=True)))
    file = tmp_path / "study" / "best.yaml"
    assert "DO NOT" not in export(load_best(file), "megatron-lm").text
    earlier = {k: v for k, v in yaml.safe_load(file.read_text()).items() if k not in ("resume", "digest")}
    file.write_text(yaml.safe_dump(earlier))
    for target in ("megatron-lm", "bridge", "best"):
        assert "An earlier release chose it" in export(load_best(file), target).warnings[0]


def test_a_file_of_settings_keeps_a_knob_that_trials_had_to_go_without(options, tmp_path):
    run_study(plan_study(options()))
    best = load_best(tmp_path / "study")
    without = best.config.but(use_precision_aware_optimizer=False)
    exported = export(best.but(config=without, ignored_knobs=("use_precision_aware_optimizer",)), "bridge")
    assert yaml.safe_load(exported.text)["optimizer"]["use_precision_aware_optimizer"] is True
    assert "DO NOT" not in exported.text


def test_under_a_capacity_the_router_sees_the_same_tokens_even_in_a_new_run(options):
    regrouping = {"micro_batch_size", "tensor_model_parallel_size", "context_parallel_size"}
    dropping = plan_study(options(f"{EXPERTS} --moe-expert-capacity-factor 1.25", new_run=True))
    assert not regrouping & varied(dropping) and "expert_model_parallel_size" in varied(dropping)
    assert set(dropping.setup.resume.held_for_routing) == regrouping
    for extra in ("", "--moe-expert-capacity-factor 4"):  # which has room for every token
        assert "micro_batch_size" in varied(plan_study(options(f"{EXPERTS} {extra}")))


def test_a_fixed_micro_batch_under_a_capacity_gets_a_warning(options, tmp_path):
    run_study(plan_study(options(f"{EXPERTS} --moe-expert-capacity-factor 1.25", fix=["mbs=2"])))
    assert "which tokens your experts drop" in load_best(tmp_path / "study").warnings[0]


def test_a_baseline_file_that_the_checkpoint_cannot_follow_does_not_win(options, tmp_path):
    fast = Config(micro_batch_size=4, overlap_grad_reduce=True, overlap_param_gather=True)
    (tmp_path / "fast.yaml").write_text(yaml.safe_dump(fast.changes()))
    plan = plan_study(options(baseline=tmp_path / "fast.yaml"))
    answer = run_study(plan).recommendation
    assert answer.baseline.config.micro_batch_size == 4 and not plan.eligible(answer.baseline.config)
    assert answer.winner.config.tensor_model_parallel_size == 2
