"""The commands read autotune's own files, and ordinary scripts that cannot start on this machine."""

import json

import pytest
from support import autotune, in_process

from autotune import load_best, predict

SCRIPT = """
DEPTH=12
START=""
if [ ! -d ckpt ]; then START="--finetune"; fi
torchrun --nproc_per_node 4 pretrain_gpt.py --num-layers ${DEPTH} --hidden-size $((64 * DEPTH)) \\
  --num-attention-heads 12 --seq-length 1024 --max-position-embeddings 1024 \\
  --micro-batch-size 2 --global-batch-size 64 --vocab-size 50257 --bf16 ${START}
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "gpu.yaml").write_text("like: a100-80gb\nmemory_gib: 60\n")
    job = ["--model=esm2-150m", "--gpus=2", "--gpu-type", folder / "gpu.yaml", "--packed", "--space=memory"]
    assert in_process(*job, "--backend=predict", "--out", folder / "study").returncode == 0
    return folder / "study"


@pytest.mark.parametrize("name", ["best.yaml", "."])
def test_predict_reads_a_studys_answer_and_gives_its_figures(study, name):
    best, answer = load_best(study), predict(from_file=study / name)
    assert answer["config"] == best.config.to_dict() and answer["job"]["packed"]
    assert answer["step_time_s"] == pytest.approx(best.result.step_time_s)
    assert answer["peak_memory_gib"] == pytest.approx(best.result.peak_memory_gib)


def test_predict_takes_a_file_of_knobs_as_its_config(tmp_path):
    (tmp_path / "knobs.yaml").write_text("tensor_model_parallel_size: 2\nmicro_batch_size: 4\n")
    flags = ["--model=llama3-8b", "--gpus=8", "--baseline", tmp_path / "knobs.yaml", "--json"]
    config = json.loads(in_process("predict", *flags).stdout)["config"]
    assert (config["tensor_model_parallel_size"], config["micro_batch_size"]) == (2, 4)


def test_an_export_to_a_name_with_a_slash_makes_that_folder(study, tmp_path):
    assert in_process("export", study, "--to=megatron-lm", f"--out={tmp_path}/new/").returncode == 0
    assert {"megatron-lm.sh", "pretrain_esm2.py"} <= {file.name for file in (tmp_path / "new").iterdir()}


def test_a_script_that_cannot_start_is_predicted_from_its_launchers_flags_and_never_measured(tmp_path):
    (tmp_path / "train.sh").write_text(SCRIPT)
    done = autotune("predict", "--json", "--", "bash", "train.sh", cwd=tmp_path)
    answer = json.loads(done.stdout)
    assert (answer["parameters"], answer["job"]["gpus"]) == (124_439_808, 4)
    assert "the flags that Bash gave its launcher" in done.stderr
    refused = autotune("--backend=cpu", "--", "bash", "train.sh", cwd=tmp_path)
    assert refused.returncode == 2 and "was not captured" in refused.stderr
