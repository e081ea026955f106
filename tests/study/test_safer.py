import pytest
from scripted import as_predicted, problem, run

from autotune import tune
from autotune.records.best import load_front
from autotune.search.optuna_samplers import OptunaSampler
from autotune.space.space import Space

LAYOUT = {"tensor_model_parallel_size": (4,), "sequence_parallel": (True,)}


def test_a_config_that_needs_more_memory_is_never_called_safer(tmp_path):
    space = tmp_path / "space.yaml"
    space.write_text("knobs:\n  micro_batch_size: 4\n  use_distributed_optimizer: [true, false]\n")
    tune("gpt2-xl", 8, backend="predict", space=str(space), out=tmp_path / "study")
    assert "safer" not in load_front(tmp_path / "study").named


@pytest.mark.parametrize(
    ("knob", "risky"), [("tp_comm_overlap", True), ("grad_reduce_in_fp32", False)], ids=["overlap", "bf16"]
)
@pytest.mark.parametrize("winner_is_risky", [True, False])
def test_the_safer_choice_drops_a_risky_feature_and_adds_none(knob, risky, winner_is_risky):
    def answer(spec):
        size, is_risky = spec.config.micro_batch_size, getattr(spec.config, knob) == risky
        # Among the leaner configs, the risky one is the faster.
        speed = (1200 if is_risky == winner_is_risky else 1100) if size == 4 else 1050 if is_risky else 1000
        return as_predicted(spec).but(tokens_per_s_per_gpu=speed, peak_memory_gib=40 + 5 * size)

    space = Space("s", {**LAYOUT, "micro_batch_size": (2, 4), knob: (False, True)})
    of = problem(space)
    found = run(answer, of, sampler=OptunaSampler(of.candidates, "random", 0)).recommendation
    assert (getattr(found.winner.config, knob) == risky) == winner_is_risky
    assert found.runner_up.config == found.winner.config.but(micro_batch_size=2, **{knob: not risky})
    assert found.runner_up.result.evidence == "measured"
