"""Arguments that need a word of warning, a refusal, or no attention at all."""

import os
import shlex

import pytest
from own_script import PATH, copy_project, needs_training
from support import autotune

from autotune import tune
from autotune.records.best import load_best
from autotune.trainers.export import export

RUN = (
    "torchrun --nproc-per-node 2 pretrain_gpt.py --num-layers 2 --hidden-size 64 --bf16 "
    "--num-attention-heads 4 --seq-length 64 --max-position-embeddings 64 --vocab-size 256 "
    "--micro-batch-size 1 --global-batch-size 2"
)


@pytest.mark.parametrize("value", ["$CKPT", '"${ROOT}/run"', "runs/$(date)", "/runs/*/last", "/runs/7"])
def test_every_export_says_which_arguments_no_shell_will_expand(tmp_path, value):
    (tmp_path / "run.sh").write_text(f"{RUN} --load {value}")
    tune(from_file=tmp_path / "run.sh", backend="predict", space="memory", out=tmp_path / "st")
    text = (tmp_path / "st" / "megatron-lm.sh").read_text()
    header = " ".join(line.removeprefix("# ") for line in text.splitlines() if line.startswith("#"))
    sentence = f"no shell will expand them: --load {shlex.split(value)[0]}."
    warnings = " ".join(export(load_best(tmp_path / "st"), "megatron-lm").warnings)
    assert (sentence in header, sentence in warnings) == (value != "/runs/7",) * 2


@needs_training
def test_a_captured_command_that_does_not_train_is_refused(tmp_path):
    command = ["--dry-run", "--", "bash", "train.sh", "--skip-train"]
    done = autotune(*command, cwd=copy_project(tmp_path), env=os.environ | {"PATH": PATH})
    assert (done.returncode, "sets --skip-train, so it takes no training step" in done.stderr) == (2, True)


@needs_training
def test_a_script_s_secret_flags_are_not_unknown_settings(tmp_path):
    project = copy_project(tmp_path)
    (project / "own.py").write_text(
        "import pretrain_tiny\n"
        "def flags(parser):\n"
        "    for name in '--hf-token', '--wandb-key', '--extra-heads': parser.add_argument(name)\n"
        "    return parser\n"
        "pretrain_tiny.main(flags)\n"
    )
    own = ["--hf-token=hunter1", "--wandb-key", "hunter2", "--extra-heads", "2"]
    command = ["--dry-run", "--", "bash", "train.sh", *own]
    done = autotune(*command, cwd=project, env=os.environ | {"PATH": PATH, "SCRIPT": "own.py"})
    assert "your own flags (--extra-heads 2)" in " ".join(done.stdout.split()), done.stderr
    assert "hunter" not in done.stdout + done.stderr
