"""Hybrids and sparse attention on CPU ranks: every layout must train as the plain one does."""

import pytest
from hybrid_cases import LATENT_EXPERTS, MIXERS, QWEN_LIKE, SPARSE
from support import needs_te_standin, tiny_job
from trial_runs import assert_same_training, request, run_trials

from autotune.job.documents import Documents
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.space.rules import check_config

pytestmark = [pytest.mark.extended, needs_te_standin]
PLAIN = Config(micro_batch_size=2)
GROUPED = PLAIN.but(moe_grouped_gemm=True, moe_token_dispatcher_type="alltoall")
TENSOR = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
STAGES = {"pipeline_model_parallel_size": 2}
UNEVEN = STAGES | {"pipeline_model_parallel_layout": "Ettt|tL"}
CONTEXT = {"context_parallel_size": 2}
NORM_OUT = {"recompute_granularity": "selective", "recompute_modules": ("gdn_norm_out",)}
MODELS = {
    "mixers": (
        MIXERS,
        PLAIN,
        [TENSOR, UNEVEN, STAGES | {"virtual_pipeline_model_parallel_size": 2}, CONTEXT],
    ),
    "qwen": (QWEN_LIKE, PLAIN, [TENSOR | NORM_OUT, UNEVEN]),
    "sparse": (SPARSE, PLAIN, [TENSOR, STAGES]),
    "latent": (LATENT_EXPERTS, GROUPED, [{"expert_model_parallel_size": 2}]),
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    software, requests = Software(device="cpu"), {}
    for name, (shape, plain, changes) in MODELS.items():
        for number, config in enumerate([plain, *(plain.but(**change) for change in changes)]):
            check_config(job := tiny_job(**shape), software, config)
            requests[f"{name}{number}"] = request(job, config, software=software, steps=2)
    packed = tiny_job(**MIXERS).but(packed=True, documents=Documents(lengths=(16, 32)))
    requests["packed"] = request(packed, Config(), software=software, steps=3)
    return run_trials(tmp_path_factory.mktemp("hybrids"), requests)


@pytest.mark.parametrize(
    ("name", "number"), [(name, n + 1) for name, (*_, changes) in MODELS.items() for n in range(len(changes))]
)
def test_a_layout_trains_as_the_plain_one(reports, name, number):
    assert_same_training(reports[f"{name}{number}"], reports[f"{name}0"])


def test_both_mixers_learn_from_packed_rows(reports):
    first, *_, last = reports["packed"][0].steps
    assert last.loss < first.loss
