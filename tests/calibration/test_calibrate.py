"""`autotune calibrate`, on a made-up cluster whose true rates are known."""

import json

import pytest
from scripted import JOB, as_predicted, run

import autotune
from autotune.cli import main
from autotune.job.gpus import load_gpu
from autotune.logs.step_time import steady_step_s

DUMP = {
    **{"num_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "vocab_size": 32000},
    **{"seq_length": 4096, "max_position_embeddings": 4096, "tokenizer_type": "NullTokenizer"},
    **{"bf16": True, "use_distributed_optimizer": True, "micro_batch_size": 1},
}


def iteration(step, seconds, batch=64, skipped=0):
    return (
        f" [2025-01-01 00:00:00] iteration {step:8d}/    1000 | consumed samples: {step * batch:12d} | "
        f"elapsed time per iteration (ms): {1000 * seconds:.1f} | learning rate: 1.0E-04 | "
        f"global batch size: {batch:5d} | number of skipped iterations: {skipped:3d} |"
    )


def write_log(path, gpus, tp, batch, gpu_type=None):
    """Writes a log with the step time that `gpu_type` predicts, or with no steps."""
    values = DUMP | {"world_size": gpus, "tensor_model_parallel_size": tp, "global_batch_size": batch}
    lines = [f"  {name} {'.' * 20} {value}" for name, value in values.items()]
    lines = ["-" * 24 + " arguments " + "-" * 24, *lines, "-" * 20 + " end of arguments " + "-" * 20]
    path.write_text("\n".join(lines))
    if gpu_type:
        seconds = autotune.predict(from_file=path, gpu_type=gpu_type)["step_time_s"]
        lines += [iteration(step, seconds * (9 if step == 1 else 1), batch) for step in range(1, 9)]
        path.write_text("\n".join(lines))
    return path


@pytest.fixture
def calibrate(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as end:
            main(["calibrate", *map(str, arguments)])
        return end.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture
def truth(tmp_path):
    h100 = load_gpu("h100")
    figures = {"like": "h100", "matmul_efficiency": 0.8 * h100.matmul_efficiency, "inter_node_bandwidth": 20}
    (tmp_path / "truth.yaml").write_text(json.dumps(figures))
    return str(tmp_path / "truth.yaml")


def test_a_few_logs_predict_a_larger_run(calibrate, tmp_path, truth):
    sizes = [(8, 2, 64), (8, 8, 32), (16, 16, 16), (32, 8, 4), (32, 2, 16)]
    logs = [write_log(tmp_path / f"{n}.log", *size, truth) for n, size in enumerate(sizes)]
    status, said = calibrate(*logs, write_log(tmp_path / "dead.log", 8, 1, 8), "--gpu-type", "h100")
    assert (status, "dead.log: It has no iteration line" in said) == (0, True), said
    assert "before" in (tmp_path / "cluster.yaml").read_text()
    large = write_log(tmp_path / "large.log", 256, 8, 32)
    true, before, after = (
        autotune.predict(from_file=large, gpu_type=name)["step_time_s"]
        for name in (truth, "h100", "cluster.yaml")
    )
    assert abs(after / true - 1) < 0.04 < 0.15 < abs(before / true - 1)
    assert load_gpu("cluster.yaml").inter_node_bandwidth < 30


def test_one_run_moves_the_rates_part_of_the_way_and_copies_of_it_no_further(calibrate, tmp_path, truth):
    logs = [write_log(tmp_path / f"{n}.log", 8, 2, 64, truth) for n in range(3)]
    said = calibrate(logs[0], "--gpu-type", "h100", "--out", "one.yaml")[1]
    calibrate(*logs, "--gpu-type", "h100", "--out", "three.yaml")
    one, true, usual = (load_gpu(name) for name in ("one.yaml", truth, "h100"))
    assert true.matmul_efficiency < one.matmul_efficiency < usual.matmul_efficiency
    assert load_gpu("three.yaml").but(name="one") == one
    assert "barely test it" in next(line for line in said.splitlines() if "network" in line)


def test_a_study_and_a_selftest_give_speed_and_memory(calibrate, tmp_path):
    def slow_and_large(spec):
        result = as_predicted(spec, speed=0.8)
        if not result.ok:
            return result
        return result.but(step_time_s=result.step_time_s / 0.8, peak_memory_gib=result.memory + 2)

    study = run(slow_and_large, trials=5, confirming=False)
    (tmp_path / "study.json").write_text(study.model_dump_json())
    document = study.model_dump(mode="json")
    selftest = {"selftest": 1, "stack": document["setup"]["stack"], "trials": document["trials"]}
    (tmp_path / "selftest.json").write_text(json.dumps(selftest))
    assert calibrate(tmp_path, "--out", "a.yaml")[0] == calibrate("selftest.json", "--out", "b.yaml")[0] == 0
    assert load_gpu("a.yaml").but(name="b") == load_gpu("b.yaml")

    winner, batch = study.recommendation.winner, JOB.global_batch_size
    after = autotune.predict(
        "esm2-15b", 8, global_batch_size=batch, gpu_type="a.yaml", fix=winner.config.changes()
    )
    assert after["step_time_s"] == pytest.approx(winner.result.step_time_s, rel=0.04)
    assert after["peak_memory_gib"] == pytest.approx(winner.result.memory, abs=0.5)
    status, said = calibrate(tmp_path, "--gpu-type", "a100")
    assert (status, "was measured on h100-80gb" in said) == (2, True)


def test_only_steady_steps_of_the_last_launch_count():
    lines = [
        *(iteration(step, 7.0) for step in range(1, 20)),
        "-------------------- end of arguments ---------------------",
        *(iteration(step, seconds) for step, seconds in ((1, 60.0), (2, 9.0), (3, 8.0))),
        *(iteration(step, 0.5, batch=16) for step in (4, 5)),
        iteration(6, 0.4, skipped=1),
        iteration(7, 2.0),
        " validation loss at iteration 7 | lm loss value: 7.0 |",
        iteration(8, 5.0),
        "  successfully saved checkpoint from iteration 8",
        iteration(9, 6.0),
        iteration(10, 2.5)[:121],
    ]
    assert steady_step_s(lines, 64) == 2.0
    assert steady_step_s([iteration(100, 3.0), iteration(200, 2.0)], 64) == 2.0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["run.log"], "--gpu-type"),
        (["missing.log", "--gpu-type", "h100"], "does not exist"),
        (["run.log", "--gpu-type", "h100"], "None of these"),
        (["other.json"], "neither"),
        (["."], "not a study's folder"),
        (["run.log", "--gpu-type", "h100", "--out", "run.log"], "not a GPU-type file"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(calibrate, tmp_path, arguments, complaint):
    text = write_log(tmp_path / "run.log", 8, 1, 8).read_text()
    (tmp_path / "other.json").write_text("[1]")
    status, said = calibrate(*arguments)
    assert (status, complaint in said) == (2, True), said
    assert (len(list(tmp_path.iterdir())), (tmp_path / "run.log").read_text()) == (2, text)
