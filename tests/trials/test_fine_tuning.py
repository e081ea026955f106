"""Packed rows and LoRA in the built-in trainer, on two real ranks with Transformer Engine's own layers."""

import random
from pathlib import Path

import pytest
from support import needs_te_standin, tiny_job, tiny_moe_job
from trial_runs import assert_same_training, launch, request, run_trials

from autotune.job.documents import Documents
from autotune.job.lora import Lora
from autotune.job.software import Software, plain_torch
from autotune.knobs.config import Config
from autotune.models.presets import LLAMA

pytestmark = [pytest.mark.megatron, pytest.mark.slow, pytest.mark.extended, needs_te_standin]
ON_CPU = Software(device="cpu")
PACKED = {"packed": True, "documents": Documents(lengths=(16, 16, 32, 48))}
DENSE = tiny_job(**LLAMA, num_layers=2, ffn_hidden_size=128, vocab_size=250)
TARGETS = ("linear_proj", "linear_fc1", "linear_fc2", "linear_kv_down_proj", "linear_q_up_proj", "router")
JOBS = {
    "packed esm": tiny_job(num_layers=2).but(**PACKED),
    "packed llama": DENSE.but(**PACKED),
    "lora": DENSE.but(lora=Lora(rank=8)),
    "lora on experts": tiny_moe_job(seq_length=32, num_layers=2, mtp_num_layers=0).but(
        lora=Lora(rank=8, targets=TARGETS)
    ),
}
PLAIN = Config(micro_batch_size=2)
SPLIT = PLAIN.but(tensor_model_parallel_size=2, sequence_parallel=True)
RECOMPUTED = PLAIN.but(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
LAYOUTS = {"split": SPLIT, "staged": PLAIN.but(pipeline_model_parallel_size=2), "recomputed": RECOMPUTED}
RING = {"ring": PLAIN.but(context_parallel_size=2)}
ALLTOALL = {"moe_token_dispatcher_type": "alltoall", "moe_grouped_gemm": True}
OTHERS = {
    "packed esm": LAYOUTS | RING,
    "packed llama": LAYOUTS | RING,
    "lora": LAYOUTS | {"tensor": SPLIT.but(sequence_parallel=False)},
    "lora on experts": {
        "spread": PLAIN.but(**ALLTOALL, expert_model_parallel_size=2),
        "split": SPLIT.but(**ALLTOALL),
    },
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    requests = {
        f"{name} {layout}": request(JOBS[name], config, software=ON_CPU, steps=3)
        for name, layouts in OTHERS.items()
        for layout, config in ({"plain": PLAIN} | layouts).items()
    }
    return run_trials(tmp_path_factory.mktemp("fine-tuning"), requests)


@pytest.mark.parametrize(("name", "layout"), [(name, one) for name, each in OTHERS.items() for one in each])
def test_every_layout_trains_the_same(reports, name, layout):
    assert_same_training(reports[f"{name} {layout}"], reports[f"{name} plain"])


def test_local_layers_pack_and_adapt_as_transformer_engines_do(reports, tmp_path):
    names = ("packed esm", "packed llama", "lora")
    local = run_trials(
        tmp_path, {n: request(JOBS[n], PLAIN, software=plain_torch("cpu"), steps=3) for n in names}
    )
    for name in names:
        assert_same_training(local[name], reports[f"{name} plain"])


def test_packed_proteins_give_the_loss_and_gradients_of_the_same_proteins_padded(tmp_path):
    import torch

    draw = random.Random(0)
    proteins = ("".join(draw.choices("LAGVSERT", k=draw.randint(5, 40))) for _ in range(40))
    (tmp_path / "proteins.fasta").write_text("".join(f">a protein\n{protein}\n" for protein in proteins))
    job = tiny_job(gpus=1, num_layers=2, global_batch_size=4, details={"token_dropout": True}).but(
        packed=True
    )
    program = [str(Path(__file__).parents[1] / "helpers" / "packed_and_padded.py")]
    done = launch(tmp_path, {"trial": request(job, PLAIN, software=ON_CPU)}, program)
    assert done.returncode == 0, done.stderr[-4000:]

    steps = torch.load(tmp_path / "trial" / "steps.pt")
    (loss, gradients), (padded_loss, padded_gradients) = steps["packed"], steps["padded"]
    assert steps["proteins"] >= 8
    assert loss == pytest.approx(padded_loss, rel=1e-5)
    for name, padded in padded_gradients.items():  # Each micro batch's gradient is rounded to bf16.
        assert (gradients[name] - padded).norm() <= 0.01 * padded.norm(), name
