"""Megatron builds the config's own model from an export, and a log's run from the flags that are rebuilt."""

import math
import multiprocessing
import shlex
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import real_parser
import real_rotary
from export_cases import JOBS, USER_FLAGS, best_of, read, sourced
from model_cases import DEEPSEEK, GPT_OSS, LENGTH, LLAMA, LLAMA3, SHAPE, YARN, job_of
from support import needs_te_standin

from autotune.api import megatron_configs
from autotune.errors import AutotuneError
from autotune.job.software import Software, plain_torch
from autotune.knobs.config import Config
from autotune.trainers.builtin.settings import builtin_settings
from autotune.trainers.export import export

pytestmark = [pytest.mark.megatron, needs_te_standin]


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(int).result()  # starts the worker now, so that no test counts it as its own
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def plain(base, width=64):
    return base ** (-np.arange(0, width, 2) / width)


def llama3(base, factor):
    """A pair that turns under once in 8,192 tokens is slowed by the factor. From four turns on it is kept."""
    kept = np.clip((8192 * plain(base) / (2 * math.pi) - 1) / 3, 0, 1)
    return plain(base) * (kept + (1 - kept) / factor)


def yarn(base, factor, length, fast=32, slow=1, rounded=True):
    """The same, but ramped over the pairs' numbers, between those that turn `fast` and `slow` times."""
    first, last = (32 * math.log(length / turns / (2 * math.pi), base) for turns in (fast, slow))
    first, last = (math.floor(first), math.ceil(last)) if rounded else (first, last)
    slowed = np.clip((np.arange(32) - first) / (last - first), 0, 1)
    return plain(base) * (1 - slowed + slowed / factor)


def magnitude(factor, mscale=1.0):
    return 1 + 0.1 * mscale * math.log(factor)


ROTATIONS = {
    "plain": (LLAMA, plain(2e5), 1),
    "partial": (SHAPE | {"model_type": "phi3", "partial_rotary_factor": 0.75}, plain(1e4, 48), 1),
    "llama3": (LLAMA | {"rope_scaling": LLAMA3}, llama3(2e5, 16), 1),
    "llama3, new spelling": (LLAMA | {"rope_parameters": LLAMA3 | {"rope_theta": 9e4}}, llama3(9e4, 16), 1),
    "linear": (LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}}, plain(2e5) / 4, 1),
    "yarn": (LLAMA | {"rope_scaling": YARN}, yarn(2e5, 6, 2048), magnitude(6)),
    "yarn, no length": (LLAMA | {"rope_scaling": YARN | {LENGTH: None}}, yarn(2e5, 6, 16384), magnitude(6)),
    "yarn, own numbers": (
        LLAMA | {"rope_scaling": YARN | {"attention_factor": 1.5, "beta_fast": 16, "beta_slow": 2}},
        yarn(2e5, 6, 2048, 16, 2),
        1.5,
    ),
    "gpt-oss, by default": (GPT_OSS, yarn(15e4, 32, 4096, rounded=False), magnitude(32)),
    "latent": (DEEPSEEK, plain(1e4), 1),
    "latent yarn": (
        DEEPSEEK | {"rope_scaling": YARN | {"mscale": 0.9, "mscale_all_dim": 0.6}, "rope_theta": 5e4},
        yarn(5e4, 6, 2048),
        magnitude(6, 0.9) / magnitude(6, 0.6),
    ),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_megatron_rotates_as_the_config_says(process, tmp_path, name):
    config, frequencies, factor = ROTATIONS[name]
    job = job_of(tmp_path, config | {"initializer_range": 0.05})
    knobs = Config(gradient_accumulation_fusion=False, apply_rope_fusion=False)
    words, _ = sourced(export(best_of(job, knobs), "megatron-lm").text)
    for angles, built_factor, deviation in (
        process(real_rotary.from_flags, words),
        process(real_rotary.from_settings, builtin_settings(job, knobs, Software(device="cpu"))),
    ):
        np.testing.assert_allclose(angles, frequencies * (real_rotary.POSITIONS - 1), rtol=1e-5)
        assert built_factor == pytest.approx(factor)
        assert deviation == pytest.approx(0.05, rel=0.03)


EXPERTS = "--num-experts 8 --moe-router-topk 2"
RUNS = [
    "",
    "--use-rope-scaling --rope-scaling-factor 32 --init-method-std 0.006 --embedding-init-method-std 0.5",
    "--rotary-seq-len-interpolation-factor 2 --rotary-interleaved --apply-layernorm-1p --no-rope-freq 4",
    "--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-beta-fast 8 --mscale 0.7 "
    "--yarn-original-max-position-embeddings 2048 --no-yarn-correction-range-round-to-int",
    "--attn-logit-softcapping 50 --qk-l2-norm --apply-residual-connection-post-layernorm",
    "--reset-attention-mask --fp32-residual-connection",
    "--fp8-format hybrid --fp8-amax-history-len 64 --fp8-amax-compute-algo max --fp8-margin 1 --no-fp8-wgrad",
    "--fp8-format e4m3 --fp8-recipe tensorwise --first-last-layers-bf16 --num-layers-at-end-in-bf16 3",
    "--use-mup --mup-base-hidden-size 256 --mup-embedding-mult 3 --qk-clip --qk-clip-threshold 30",
    f"{EXPERTS} --moe-z-loss-coeff 0.001 --moe-input-jitter-eps 0.01 --moe-router-bias-update-rate 0.01 "
    "--moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 0.01 0.002 "
    "--moe-expert-capacity-factor 1.5 --moe-token-drop-policy position --mtp-num-layers 1 "
    "--mtp-loss-scaling-factor 0.3",
]


@pytest.mark.parametrize("extra", RUNS)
def test_the_export_of_a_log_gives_megatron_the_same_model(process, tmp_path, extra):
    def parse(words):
        return process(real_parser.parse, words, {}, 16, 9)

    args, holders, log = parse(shlex.split(USER_FLAGS + extra))
    run = read(tmp_path, log)
    assert "neither knows" not in run.warnings[-1]
    precision, _, recipe = run.precision.partition("-")
    job = JOBS["llama"].but(model=run.model, precision=precision, fp8_recipe=recipe or "tensorwise")
    new_args, new_holders, _ = parse(
        sourced(export(best_of(job, run.config, run.arguments), "megatron-lm").text)[0]
    )

    def differences(old, new):
        return {name for name, value in vars(old).items() if value != getattr(new, name)}

    assert differences(args, new_args) <= {"train_iters", "mock_data", "tokenizer_type"}
    assert not differences(holders["transformer"], new_holders["transformer"])


def test_a_forks_own_setting_in_a_log_is_passed_on_and_named(process, tmp_path):
    *_, log = process(real_parser.parse, shlex.split(USER_FLAGS), {}, 16, 9)
    run = read(tmp_path, log.replace("  hidden_size ..", "  residual_gain ...... 0.5\n  hidden_size .."))
    assert "--residual-gain 0.5" in " ".join(run.arguments)
    assert "--residual-gain" in run.warnings[-1]


@pytest.mark.filterwarnings("ignore")
def test_the_configs_for_ones_own_loop_have_the_users_settings(tmp_path):
    def transformer(extra):
        run = read(tmp_path, USER_FLAGS + extra)
        best = best_of(JOBS["llama"].but(model=run.model), run.config, run.arguments, plain_torch("cuda"))
        return megatron_configs(best)[0]

    built = transformer("--init-method-std 0.006 --apply-layernorm-1p --no-rope-freq 2")
    assert (built.init_method_std, built.layernorm_zero_centered_gamma) == (0.006, True)
    assert built.no_rope_freq == [0, 1] * 16
    with pytest.raises(AutotuneError, match="init_method_xavier_uniform"):
        transformer("--init-method-xavier-uniform")
