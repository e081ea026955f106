"""A measured study of a tiny hybrid with both mixers, through a Megatron-LM script on two CPU ranks.

The script is the tests' own, on `megatron.training`. If MEGATRON_LM names a checkout, it is that one's
pretrain_hybrid.py.
"""

import os
import re
import shlex

import pytest
from own_script import NEEDS_TRAINING, PATH, copy_project
from support import autotune, needs_te_standin

from autotune import load_best
from autotune.storage.study_dir import load_study
from autotune.trainers.read import read_user_run

pytestmark = [*NEEDS_TRAINING, pytest.mark.extended, needs_te_standin]
FLAGS = [
    "--hybrid-layer-pattern 'M|G*-M-'",
    "--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec",
    "--hidden-size 64 --num-attention-heads 4 --swiglu --ffn-hidden-size 128 --normalization RMSNorm",
    "--disable-bias-linear --position-embedding-type none --untie-embeddings-and-output-weights",
    "--mamba-state-dim 16 --mamba-head-dim 16 --mamba-num-groups 2",
    "--linear-key-head-dim 16 --linear-value-head-dim 16 --linear-num-key-heads 4 --linear-num-value-heads 8",
    "--seq-length 64 --max-position-embeddings 64 --bf16 --attention-dropout 0 --hidden-dropout 0",
    "--tokenizer-type NullTokenizer --vocab-size 255 --mock-data --num-workers 0",
    "--no-create-attention-mask-in-dataloader",
    "--global-batch-size 8 --train-iters 4 --lr 1e-3 --log-interval 1 --eval-interval 100 --eval-iters 0",
    "--pipeline-model-parallel-size 2",
    "--micro-batch-size 1",
]
SPACE = """others: baseline
knobs:
  tensor_model_parallel_size: [1, 2]
  pipeline_model_parallel_size: [1, 2]
  pipeline_model_parallel_layout: auto
  micro_batch_size: [1, 4]
"""


def write_script(project, flags):
    checkout = os.environ.get("MEGATRON_LM")
    script = shlex.quote(f"{checkout}/pretrain_hybrid.py" if checkout else "pretrain_tiny.py")
    torchrun = "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"{torchrun} --local-addr 127.0.0.1 {script} {' '.join(flags)} 2>&1 | tee train.log"
    (project / "hybrid.sh").write_text(f"set -eo pipefail\nexport CUDA_DEVICE_MAX_CONNECTIONS=1\n{command}\n")


def test_the_study_searches_the_layout_and_its_diff_trains(tmp_path):
    def run(*arguments):
        command = (*arguments, "--", "bash", "hybrid.sh")
        done = autotune(
            *command, cwd=project, env=os.environ | {"PATH": PATH, "AUTOTUNE_TE_STANDIN": "1"}, timeout=900
        )
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout

    project, out = copy_project(tmp_path), tmp_path / "study"
    write_script(project, FLAGS)
    (tmp_path / "space.yaml").write_text(SPACE)
    said = run(
        "--backend=cpu", "--trials=4", "--no-confirm", "--space", tmp_path / "space.yaml", "--out", out
    )
    study, best = load_study(out), load_best(out)
    assert study.setup.script.unmodelled == ()
    assert [trial.result.failure for trial in study.trials] == [None] * len(study.trials)
    assert study.trials[0].config.pipeline_model_parallel_layout == "Et|t*5L"
    assert (
        len(
            {
                (t.config.tensor_model_parallel_size, t.config.pipeline_model_parallel_size)
                for t in study.trials
            }
        )
        > 1
    )
    assert best.result.evidence == "measured"

    changes = re.findall(r"^([-+]) (--.*)$", said, re.MULTILINE)
    removed = [flag for sign, flag in changes if sign == "-"]
    assert removed and set(removed) <= set(FLAGS)
    write_script(project, [f for f in FLAGS if f not in removed] + [f for sign, f in changes if sign == "+"])
    losses = [float(loss) for loss in re.findall(r"lm loss: (\S+)", run("simulate"))]
    assert losses[-1] < losses[0]
    again = read_user_run(project / "train.log")
    assert (again.config, again.model.layers) == (best.config, best.job.model.layers)
