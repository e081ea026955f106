"""A knob that nothing prices would be searched blind, or held with no effect on the answer."""

from itertools import chain

import pytest
from export_cases import DEEPSEEK, HELD, HELD_MOE, HELD_SQUARED_RELU, JOBS, sample

from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.split import balanced_layout
from autotune.predictor.predict import predict_configs
from autotune.space.rules import violations

# For the knobs whose effect shows only beside another.
PARTNERS = [
    Config(transformer_impl="local", masked_softmax_fusion=False),
    Config(transformer_impl="local"),
    Config(context_parallel_size=8, cp_comm_type="a2a+p2p", hierarchical_context_parallel_sizes=(4, 2)),
]


def neighbours(job, config, knob):
    """Legal configs that differ in this knob, and in no other that can stay."""
    values = [*knob.values(job), *(getattr(other, knob.name) for other in (*HELD, Config())), (2, 4)]
    if knob.kind == "text":
        values = [None, balanced_layout(job.model, job.seq_length, config.pipeline_model_parallel_size, 1)]
    elif knob.balanced:
        own = getattr(config, knob.name)
        values = [not own] if knob.kind == "flag" else range(1, job.model.num_layers)
    for value in dict.fromkeys(values):
        if isinstance(value, tuple) == (knob.kind in ("words", "counts")) and value != getattr(
            config, knob.name
        ):
            idle = {name: other.default for name, other in KNOBS.items() if knob.name in other.enabled_by}
            yield config.but(**{knob.name: value})
            yield config.but(**idle, **{knob.name: value})


def is_priced(knob):
    biased = JOBS["llama"].but(model=JOBS["llama"].model.but(add_bias_linear=True))
    cases = [(biased, config) for config in (*PARTNERS, *HELD)]
    cases += [(DEEPSEEK, HELD_MOE), (DEEPSEEK, HELD_MOE.but(moe_paged_stash=False))]
    cases.append((make_job("nemotron-3-nano", 8), HELD_SQUARED_RELU))
    names = ("deepseek", "gpt-oss", "llama", "muon", "uneven")
    for job, config in chain(
        cases, ((JOBS[name], config) for name in names for config in sample(name, size=4))
    ):
        for other in neighbours(job, config, knob):
            # The predictor takes any split of the layers, though one knob alone seldom gives a legal one.
            if (
                knob.enabled_by and knob.balanced and config.pipeline_model_parallel_size > 1
            ) or not violations(job, Software(), other):
                before, after = predict_configs(job, [config, other], Software())
                if before != after:
                    return True
    return False


@pytest.mark.parametrize("knob", KNOBS.values(), ids=KNOBS)
def test_some_prediction_depends_on_it(knob):
    assert is_priced(knob), f"no prediction changes with {knob.name}: give it a cost"
