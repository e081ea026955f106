"""The plain config, with which a winner's loss is compared, must train the same model."""

import pytest

from autotune.knobs.config import Config
from autotune.options import Options
from autotune.request import resolve
from autotune.search.problem import basic_setup
from autotune.space.rules import violations
from autotune.study.checks import plain_config


@pytest.mark.parametrize(("model", "lora_rank"), [("qwen3-30b-a3b", 8), ("nemotron-3-nano", None)])
def test_experts_stay_grouped_under_lora_and_in_a_hybrid(model, lora_rank):
    setup = basic_setup(resolve(Options(model, 64, lora_rank=lora_rank, backend="predict")))
    plain = plain_config(setup, Config(expert_model_parallel_size=8, moe_grouped_gemm=True))
    assert plain.moe_grouped_gemm and not violations(setup.job, setup.software, plain)


def test_packed_fine_tuning_keeps_the_micro_batch_that_makes_its_rows():
    setup = basic_setup(resolve(Options("llama3-1b", 8, packed=True, seq_length=1024, backend="predict")))
    assert plain_config(setup, Config(micro_batch_size=2, overlap_grad_reduce=True)).micro_batch_size == 2
