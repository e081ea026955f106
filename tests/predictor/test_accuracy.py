"""The benchmark on published runs: what it reads, what it must not, and how it scores."""

import json

import accuracy
import pytest
from click.testing import CliRunner
from published import read_runs, run_inputs
from support import in_process
from sweeps import any_run_inputs

ARGS = """--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048
--vocab-size 50257 --fp16
--max-position-embeddings 2048 --global-batch-size 64 --micro-batch-size 2 --pipeline-model-parallel-size 4
--attention-backend unfused --decoder-first-pipeline-num-layers 3 --cross-entropy-loss-fusion"""
RUN = {
    "id": "one",
    "group": "made up",
    "dataset": "first",
    "gpu": "A100",
    "gpu_memory_gib": 80,
    "num_gpus": 16,
    "gpus_per_node": 8,
    "model": {"family": "gpt", "num_layers": 24, "hidden_size": 2048, "num_attention_heads": 16},
    "seq_length": 2048,
    "global_batch_size": 64,
    "config": {"micro_batch_size": 2, "pipeline_model_parallel_size": 4, "recompute_granularity": "none"},
    "measured": {"memory_rank": "max"},
    "scores": ["memory", "time", "fits"],
    "gpu_type": "a100-80gb",
    "args": ARGS.split(),
}


def changed(**parts):
    return RUN | {
        key: RUN.get(key, {}) | part if isinstance(part, dict) else part for key, part in parts.items()
    }


def answer(run):
    return accuracy.answers(run)[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "run",
    [
        changed(**dict.fromkeys(RUN.keys() - {"model"})),
        changed(gpu="MI300X", gpu_memory_gib=192),
        changed(gpu="NVIDIA H100 80GB HBM3", gpu_memory_gib=None),
        changed(num_gpus=12),
        changed(model={"family": "falcon", "position_embedding_type": "alibi", "normalization": None}),
        changed(config={"pipeline_model_parallel_size": 16, "micro_batch_size": 3}),
        changed(config={"tensor_model_parallel_size": 16, "pipeline_model_parallel_size": None}),
        changed(
            config={"precision": "fp8", "attention": "flash2", "recompute_granularity": "full", "new": 1}
        ),
        changed(config={"recompute_granularity": "selective"}, extra={"recompute_modules": ["norm"]}),
        changed(extra={"flags": {"decoder-last-pipeline-num-layers": 3, "never-heard-of": [1]}}),
        changed(framework="another trainer"),
    ],
)
def test_every_run_of_a_sweep_gets_a_prediction(run):
    peak, seconds, fits, _ = answer(run | {"args": None, "scores": ["search"]})
    assert 2**29 < peak < 2**37 and 0 < seconds < 100 and isinstance(fits, bool)


def test_null_means_megatrons_default():
    _, config, software = any_run_inputs(changed(args=None, config={"use_distributed_optimizer": None}))
    assert config.grad_reduce_in_fp32 and not config.use_distributed_optimizer and software.transformer_engine
    assert not any_run_inputs(changed(args=None, config={"precision": "fp16"}))[1].grad_reduce_in_fp32


def test_a_scored_run_gets_the_answer_of_the_users_own_command(tmp_path):
    (tmp_path / "run.txt").write_text(f"pretrain_gpt.py {ARGS}")
    done = in_process(
        "predict", "--from", tmp_path / "run.txt", "--gpus", 16, "--gpu-type", "a100-80gb", "--json"
    )
    theirs, ours = json.loads(done.stdout), answer(changed(model=None, config=None))
    assert (ours.step_time_s, ours.peak_allocated_bytes) == (
        theirs["step_time_s"],
        round(theirs["peak_allocated_gib"] * 2**30),
    )
    assert run_inputs(RUN).config.num_layers_in_first_pipeline_stage == 3


def test_only_the_measured_rank_changes_a_prediction():
    other = changed(
        id="two",
        group="other",
        dataset="second",
        measured={"step_time_s": 9.0, "peak_allocated_bytes": 1, "oom": True},
        extra={"peak_allocated_by_step10_bytes": 1, "failed": True},
    )
    assert answer(other) == answer(RUN)
    assert (
        answer(changed(measured={"memory_rank": "last"})).peak_allocated_bytes
        < answer(RUN).peak_allocated_bytes
    )


def test_scores_are_means_of_data_sets_and_a_missing_prediction_is_all_wrong(tmp_path):
    seconds = answer(RUN).step_time_s
    runs = [
        changed(measured={"step_time_s": seconds / 1.1}),
        changed(measured={"step_time_s": seconds / 0.7}),
        changed(id="broken", dataset="second", args=["--num-experts", "8"], measured={"step_time_s": 1.0}),
        changed(id="unmeasured", measured=None),
    ]
    source, out = tmp_path / "runs.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\r\n".join(map(json.dumps, runs)).encode("utf-8-sig"))
    result = CliRunner().invoke(
        accuracy.main, [str(source), "--predictions", str(out)], catch_exceptions=False
    )
    assert "60.00%" in next(line for line in result.output.splitlines() if "mean of these" in line)
    lines = read_runs(out)
    assert [line["step_time_s"] for line in lines] == [seconds, seconds, None, seconds]
    assert list(lines[-1]) == ["id", "peak_allocated_bytes", "step_time_s", "fits", "peak_device_bytes"]
