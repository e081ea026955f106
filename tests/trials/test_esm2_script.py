"""`pretrain_esm2.py --packed` in Megatron-LM's own loop, on two CPU ranks."""

import os
import random
import re

import pytest
from own_script import NEEDS_TRAINING, PATH
from support import autotune, needs_te_standin

from autotune.trials import ESM2_FOLDER

pytestmark = [*NEEDS_TRAINING, pytest.mark.extended, needs_te_standin]
LAUNCH = "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
FLAGS = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64
    --bf16 --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0 --attention-backend fused
    --micro-batch-size 2 --global-batch-size 8 --calculate-per-token-loss --packed --token-dropout
    --data-path proteins.fasta --train-iters 4 --lr 2e-3 --log-interval 1 --num-workers 0
    --eval-interval 4 --eval-iters 1 --load saved --finetune
"""


def test_packed_proteins_train_alike_in_a_pipeline_and_round_a_ring(tmp_path):
    draw = random.Random(0)  # These lengths need no padding for two context ranks, so the rows stay the same.
    proteins = ("".join(draw.choices("LAGV", k=4 * draw.randint(1, 9) + 2)) for _ in range(200))
    (tmp_path / "proteins.fasta").write_text("".join(f">a protein\n{protein}\n" for protein in proteins))

    def losses(more):
        command = [*LAUNCH.split(), ESM2_FOLDER / "pretrain_esm2.py", *FLAGS.split(), *more.split()]
        done = autotune(
            "simulate",
            "--",
            *command,
            cwd=tmp_path,
            env=os.environ | {"PATH": PATH, "AUTOTUNE_TE_STANDIN": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"},
            timeout=600,
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return [float(loss) for loss in re.findall(r"iteration +\d+/.* lm loss: (\S+)", done.stdout)]

    first = losses("--save saved --save-interval 4 --no-save-optim")  # All layouts go on from these weights.
    ring, staged = losses("--context-parallel-size 2"), losses("--pipeline-model-parallel-size 2")
    assert len(ring) == 4 and ring[0] < first[0] - 0.2
    assert ring == pytest.approx(staged, rel=2e-3)
