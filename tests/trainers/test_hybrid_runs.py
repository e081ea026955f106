"""Reading a hybrid's run in Megatron's old and new spellings, and exporting its split."""

import shlex

import pytest
from hybrid_cases import LATENT_EXPERTS, MIXERS, QWEN_LIKE, SPARSE
from support import tiny_job

from autotune.errors import InputError
from autotune.job.job import Job
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.records.best import Best
from autotune.records.result import Result
from autotune.space.rules import violations
from autotune.trainers.megatron_lm.rewrite import rewrite
from autotune.trainers.read import read_run_text
from autotune.trainers.registry import TARGETS
from autotune.trainers.values.flags import from_fields, spell_all
from autotune.trainers.values.listed import unknown_values

FLAGS = "--hidden-size 512 --num-attention-heads 8 --seq-length 128 --micro-batch-size 1 --bf16 "
FLAGS += "--global-batch-size 8 --vocab-size 256 --position-embedding-type none "
TWO_STAGES = "--pipeline-model-parallel-size 2 "
LAYOUT, VIRTUAL = "pipeline_model_parallel_layout", "virtual_pipeline_model_parallel_size"


def read(flags, script="pretrain_hybrid.py"):
    return read_run_text(f"python {script} {FLAGS} {flags}", "run", 2, None)


def test_bridge_refuses_sparse_attention_that_another_trainer_built():
    job = make_job("glm-5", 8)
    details = job.model.details.but(recipe='{"ms-swift": {"lora": null, "packed": false}}')
    assert "as a hybrid" in TARGETS["bridge"].refusal(job.but(model=job.model.but(details=details)))


def best_of(job, config, **more):
    result = Result(evidence="predicted", backend="predict")
    return Best(job=job, config=config, result=result, stack=Software(), **more)


def diff_to(run, **changes):
    job = Job(model=run.model, gpus=2, seq_length=128, global_batch_size=8)
    return rewrite(best_of(job, run.config.but(**changes), user_arguments=run.arguments))[2].split("\n")


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ("--hybrid-layer-pattern 'M-*-/MM/MM'", "M-*-/MM/MM"),
        ("--hybrid-layer-pattern 'M-*-' --num-layers 9", "M-*-"),
        ("--hybrid-override-pattern 'M-*-' --mtp-hybrid-override-pattern M --mtp-num-layers 2", "M-*-/M/M"),
        ("--num-layers 6 --hybrid-attention-ratio 0.2 --hybrid-mlp-ratio 0.5", "M--*M-"),
        ("--num-layers 3", "MMM"),
    ],
)
def test_every_spelling_gives_the_pattern(flags, pattern):
    assert str(read(flags).model.hybrid) == pattern


def test_bars_are_the_split():
    uneven = read(TWO_STAGES + "--hybrid-layer-pattern 'M-*|-/M'").config
    even = read(TWO_STAGES + "--hybrid-layer-pattern 'M|-|*|-'").config
    assert (getattr(uneven, LAYOUT), getattr(uneven, VIRTUAL)) == ("Et*3|tmL", None)
    assert (getattr(even, LAYOUT), getattr(even, VIRTUAL)) == (None, 2)


@pytest.mark.parametrize(
    "flag", ["--experimental-attention-variant gdn", "--linear-attention-type gated_delta_net"]
)
def test_delta_net_is_read_under_either_flag(flag):
    model = read(f"--num-layers 4 {flag} --linear-attention-freq '([1]*3+[0])'", "pretrain_gpt.py").model
    assert [type(layer[0]).__name__ for layer in model.layers] == ["GatedDeltaNet"] * 3 + ["Attention"]


@pytest.mark.parametrize(
    ("flags", "script", "complaint"),
    [
        ("--hybrid-layer-pattern W-C-", "pretrain_hybrid.py", "compressed sparse attention"),
        ("--hybrid-layer-pattern M- --spec own.specs delta_product", "pretrain_hybrid.py", "own layer spec"),
        ("--num-layers 2", "train_my_hybrid.py", "a hybrid model"),
        ("--num-layers 2 --is-hybrid-model", "pretrain_gpt.py", "a hybrid model"),
        ("--num-layers 2 --experimental-attention-variant gdn2", "pretrain_gpt.py", "this architecture"),
        (TWO_STAGES + "--hybrid-layer-pattern 'M|-|M'", "pretrain_hybrid.py", "3 segments"),
    ],
)
def test_what_cannot_be_priced_is_refused(flags, script, complaint):
    with pytest.raises(InputError, match=complaint):
        read(flags, script)


def test_the_diff_moves_the_bars_and_adds_no_layout():
    run = read(TWO_STAGES + "--hybrid-layer-pattern 'M-|*-'")
    assert diff_to(run) == ["No flag changes."]
    assert diff_to(run, **{LAYOUT: "Et*3|tL"}) == [
        "- --hybrid-layer-pattern 'M-|*-'",
        "+ --hybrid-layer-pattern 'M-*|-'",
    ]
    assert "+ --hybrid-layer-pattern 'M-*-'" in diff_to(run, pipeline_model_parallel_size=1)
    assert "+ --hybrid-layer-pattern 'M|-|*|-'" in diff_to(run, **{VIRTUAL: 2})
    assert not any("virtual" in line for line in diff_to(run, **{VIRTUAL: 2}))


def test_a_run_with_the_old_spelling_is_split_only_evenly():
    run = read("--num-layers 4 --hybrid-override-pattern 'M-*-'", "pretrain_mamba.py")
    job, stages = (
        Job(model=run.model, gpus=2, seq_length=128, global_batch_size=8),
        {"pipeline_model_parallel_size": 2},
    )
    assert diff_to(run, **stages) == ["+ --pipeline-model-parallel-size 2"]
    assert violations(job, Software(), run.config.but(**stages, **{LAYOUT: "Et*3|tL"}), run.rules)


@pytest.mark.parametrize("target", ["megatron-lm", "bridge"])
@pytest.mark.parametrize(
    ("shape", "knobs"),
    [
        (MIXERS, {LAYOUT: "Et*3|tL"}),
        (MIXERS, {VIRTUAL: 2}),
        (LATENT_EXPERTS, {LAYOUT: "Et*3|tmmL", "moe_grouped_gemm": True}),
        (QWEN_LIKE, {LAYOUT: "Et*3|tL"}),
        (SPARSE, {}),
    ],
)
def test_an_export_is_read_back(target, shape, knobs):
    job, config = tiny_job(**shape), Config(pipeline_model_parallel_size=2, **knobs)
    text = TARGETS[target].render(best_of(job, config)).body
    assert TARGETS[target].read(text, job).changes(config).keys() <= {"bucket_size"}
    if target == "megatron-lm":
        words = shlex.split(text, comments=True)
        assert words.count("--hybrid-layer-pattern") == bool(job.model.hybrid)
        assert ("--no-rope-fusion" in words) == (shape is SPARSE)
        assert read_run_text(text, "tiny", 2, None).model.layers == job.model.layers


def test_a_listed_mixer_setting_that_is_not_priced_is_named():
    usual = {"linear_cp_mode": "headwise", "use_mamba_mem_eff_path": True}
    assert not unknown_values(from_fields(usual))
    assert unknown_values(from_fields({"linear_cp_mode": "chunkwise"})) == {"linear_cp_mode": "chunkwise"}
    assert spell_all(from_fields({"use_mamba_mem_eff_path": False})) == [("--disable-mamba-mem-eff-path",)]
