"""The Megatron-LM export of a study that began with `--from`."""

import pytest
from export_cases import LLAMA, USER_FLAGS, best_of, read, sample, sourced

from autotune.errors import InputError
from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.records.script import Script
from autotune.space.legal import legal_configs
from autotune.space.space import load_space
from autotune.trainers.export import export
from autotune.trainers.megatron_lm.read_command import read_command
from autotune.trainers.megatron_lm.rewrite import flag_changes
from autotune.trainers.values.flags import parse
from autotune.trainers.values.knobs import read_knobs


@pytest.fixture
def rewritten(tmp_path):
    def rewrite(extra, job=LLAMA, flags=USER_FLAGS, **knobs):
        run = read(tmp_path, flags + extra, job.gpus)
        return export(best_of(job, run.config.but(**knobs), run.arguments), "megatron-lm")

    return rewrite


def test_conflicting_flags_go_and_the_diff_shows_only_what_changed(rewritten):
    """Megatron-LM#1487: no appended flag could undo `--recompute-activations` or an overlap."""
    exported = rewritten(
        "--recompute-activations --overlap-grad-reduce --tensor-model-parallel-size=2 --seed 7",
        recompute_granularity="full",
        recompute_modules=None,
        recompute_method="uniform",
        recompute_num_layers=1,
        overlap_grad_reduce=False,
        micro_batch_size=2,
    )
    assert exported.diff.splitlines() == [
        "- --micro-batch-size 1",
        "+ --micro-batch-size 2",
        "- --overlap-grad-reduce",
        "- --recompute-activations",
        "+ --recompute-granularity full",
        "+ --recompute-method uniform",
        "+ --recompute-num-layers 1",
    ]
    line = " ".join(sourced(exported.text)[0])
    assert "--recompute-activations" not in line and "--overlap-grad-reduce" not in line
    assert "--lr 3e-4 --train-iters 1000 --mock-data --tokenizer-type NullTokenizer --seed 7" in line
    assert not exported.warnings


def test_keeping_the_baseline_changes_no_flag(rewritten):
    exported = rewritten("--tensor-model-parallel-size 2 --save out --save-interval 9")
    assert (exported.diff, exported.warnings) == ("No flag changes.", ())
    assert export(best_of(), "megatron-lm").diff == ""


def test_a_rewritten_run_reads_back(tmp_path):
    extra = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 4 --overlap-grad-reduce"
    run = read(tmp_path, USER_FLAGS + extra + " --ddp-num-buckets 3 --checkpoint-activations")
    job = LLAMA.but(model=run.model)
    for config in sample("llama"):
        again = read(tmp_path, export(best_of(job, config, run.arguments), "megatron-lm").text)
        assert (again.model, again.config, again.gpus) == (run.model, config, job.gpus)


def test_a_global_batch_that_was_implied_is_pinned(rewritten):
    flags = USER_FLAGS.replace("--global-batch-size 96", "")
    exported = rewritten("", LLAMA.but(global_batch_size=16), flags, tensor_model_parallel_size=4)
    assert "+ --global-batch-size 16" in exported.diff


def test_job_flags_given_beside_the_file_reach_the_export(rewritten):
    diff = rewritten("--use-distributed-optimizer", LLAMA.but(seq_length=16384, optimizer="muon")).diff
    for line in ("--seq-length 16384", "--max-position-embeddings 16384", "--optimizer muon"):
        assert f"+ {line}" in diff


def test_users_values_reach_bash_unchanged(rewritten, tmp_path):
    exported = rewritten(r"""--wandb-exp-name 'a b; $(touch ran) #c' --split "9,1,0" --x "it's \$5" --y ''""")
    words = sourced(exported.text, cwd=tmp_path)[0]
    start = words.index("--wandb-exp-name")
    assert words[start + 1 : start + 8 : 2] == ["a b; $(touch ran) #c", "9,1,0", "it's $5", ""]
    assert not (tmp_path / "ran").exists()


def test_a_home_folder_is_resolved_before_it_is_quoted(rewritten, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    assert "--data-cache-path /home/ada/cache" in rewritten("--data-cache-path ~/cache").text


@pytest.mark.parametrize(
    ("extra", "knobs", "warning"),
    [
        ("--load c --ckpt-format torch", {"pipeline_model_parallel_size": 2}, "will not resume"),
        ("--load c --use-distributed-optimizer", {"tensor_model_parallel_size": 2}, "will not resume"),
        ("--save c --use-distributed-optimizer", {"tensor_model_parallel_size": 2}, "will not resume"),
        ("--load c", {"use_distributed_optimizer": True}, "changes use_distributed_optimizer"),
        ("", {"micro_batch_size": 24, "tensor_model_parallel_size": 4}, "a mask of 1.5 GiB"),
        ("--hf-token abc", {}, "Put yours back in place of REDACTED in --hf-token"),
    ],
)
def test_what_may_bite_gets_a_warning(rewritten, extra, knobs, warning):
    (said,) = rewritten(extra, **knobs).warnings
    assert warning in said


def test_a_checkpoint_gets_no_warning_while_the_layout_holds(rewritten):
    assert not rewritten("--load c --ckpt-format torch", micro_batch_size=2).warnings


def test_lengths_that_a_script_takes_from_its_checkpoint_get_no_flag():
    given = ("--use-checkpoint-args", "--load", "c", "--bf16", "--micro-batch-size", "1")
    script = Script(
        command=(), cwd="", trainer="megatron-lm", path="", digest="", seq_length=LLAMA.seq_length
    )
    new = read_knobs(parse(given), LLAMA.model).but(micro_batch_size=2)

    def added(job):
        return {flag[0] for flag in flag_changes(given, job, new, script, Software())[1]}

    # Without its flag, the global batch would follow the micro batch.
    assert added(LLAMA) == {"--micro-batch-size", "--global-batch-size"}
    assert added(LLAMA.but(seq_length=1024)) == {"--micro-batch-size", "--global-batch-size", "--seq-length"}


@pytest.mark.parametrize("flags", ["--optimizer muon --use-distributed-optimizer", "--optimizer dist_muon"])
def test_muons_update_changes_only_for_a_batch_size_and_that_is_announced(rewritten, flags):
    job = LLAMA.but(optimizer="muon")
    assert rewritten(flags, job).diff == "No flag changes."
    exported = rewritten(flags, job, muon_ns_batch_size=2)
    assert "can change the update itself" in exported.warnings[0]
    assert {"+ --muon-no-split-qkv", "+ --muon-tp-mode layer_sharded"} < set(exported.diff.splitlines())


def test_the_users_other_flags_limit_the_search_and_the_export(rewritten, tmp_path):
    extra = "--calculate-per-token-loss --rampup-batch-size 16 16 1000"
    run = read(tmp_path, USER_FLAGS + extra)
    table = legal_configs(LLAMA, Software(), load_space("default").holding(run.config.held), run.rules).table
    assert not table["average_in_collective"].any()
    assert set(table.mbs * table.dp) == {1, 2, 4, 8, 16}
    with pytest.raises(InputError, match=r"average_in_collective .* --calculate-per-token-loss"):
        rewritten(extra, average_in_collective=True)


def test_held_flags_stay_as_typed_unless_the_config_changes_them(rewritten):
    held = "--attention-backend=flash --no-gradient-accumulation-fusion --deterministic-mode"
    kept = rewritten(held, micro_batch_size=2)
    assert held in " ".join(sourced(kept.text)[0]) and not kept.warnings
    assert rewritten(held, attention_backend="auto").diff == "- --attention-backend flash"


def test_a_config_tuned_without_the_users_fusion_says_so(tmp_path):
    run = read(tmp_path, USER_FLAGS)
    best = best_of(LLAMA, run.config, run.arguments, Software(gradient_accumulation_fusion=False))
    (said,) = export(best, "megatron-lm").warnings
    assert "fusion off, unlike your run" in said


@pytest.mark.parametrize("release", [(0, 20), (0, 21)])
def test_an_export_switches_off_the_expert_defaults_that_came_with_0_21(tmp_path, release):
    job, software = make_job("mixtral-8x7b", 8), Software().with_megatron(release)
    text = export(best_of(job, software=software), "megatron-lm").text
    assert "--moe-token-dispatcher-type allgather" in text
    assert ("--no-moe-grouped-gemm" in text) == (release == (0, 21))
    assert not read(tmp_path, text).config.moe_grouped_gemm

    given, new = ("--num-experts", "8", "--bf16"), read_knobs({"bf16": True}, job.model)
    added = flag_changes(given, job, new, None, software)[1]
    for flag in (("--no-moe-grouped-gemm",), ("--moe-token-dispatcher-type", "allgather")):
        assert (flag in added) == (release == (0, 21))


def test_flags_that_leave_the_experts_to_a_releases_defaults_say_which_were_assumed():
    flags = "--num-layers 2 --num-experts 8 --moe-token-dispatcher-type flex"
    assert "add `--moe-grouped-gemm`" in read_command(flags).notes[0]
    assert not read_command(f"{flags} --no-moe-grouped-gemm").notes
