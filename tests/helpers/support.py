"""Helpers that many tests share."""

import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO

import pytest

from autotune.cli import main
from autotune.job.job import Job
from autotune.models.model import Model
from autotune.models.presets import LLAMA
from autotune.trials.standins import te

AUTOTUNE = [sys.executable, "-P", "-m", "autotune"]
TINY_ESM = {
    "model_type": "esm",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 256,
    "vocab_size": 33,
    "position_embedding_type": "rotary",
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
needs_te_standin = pytest.mark.skipif(bool(te.why_unavailable()), reason="needs the `simulate` extra")


def autotune(*arguments, **options):
    """Runs the command in a process of its own, for tests that start ranks or need their own environment."""
    return subprocess.run([*AUTOTUNE, *map(str, arguments)], capture_output=True, text=True, **options)


def in_process(*arguments, cwd="."):
    """Runs the command in this process, which saves a start-up. The result looks like a process's."""
    out, err = StringIO(), StringIO()
    with chdir(cwd), redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as end:
        main([str(argument) for argument in arguments])
    return subprocess.CompletedProcess(arguments, end.value.code, out.getvalue(), err.getvalue())


def tiny_job(gpus=2, seq_length=64, global_batch_size=8, optimizer="adam", **shape):
    """A job that two CPU ranks step in a fraction of a second."""
    usual = {"name": "tiny", "family": "esm2", "num_layers": 4, "hidden_size": 64, "num_attention_heads": 4}
    model = Model.parse(usual | {"vocab_size": 33} | shape)
    batch = {"seq_length": seq_length, "global_batch_size": global_batch_size}
    return Job.parse({"model": model, "gpus": gpus, "gpu_type": "cpu", "optimizer": optimizer} | batch)


def tiny_moe_job(**changes):
    """A small DeepSeek-V3: a dense layer, routed and shared experts, latent attention and one more token."""
    pattern = (0,) + (1,) * (changes.get("num_layers", 4) - 1)
    moe = {"num_moe_experts": 4, "moe_ffn_hidden_size": 128, "moe_layer_freq": pattern}
    moe |= {
        "moe_shared_expert_intermediate_size": 128,
        "moe_aux_loss_coeff": 1e-4,
        "moe_router_dtype": "fp32",
    }
    mla = {
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_head_dim": 16,
        "qk_pos_emb_head_dim": 16,
        "v_head_dim": 16,
    }
    shape = LLAMA | {"vocab_size": 250, "moe": moe, "mla": mla, "qk_layernorm": True, "mtp_num_layers": 1}
    return tiny_job(**shape | changes)
