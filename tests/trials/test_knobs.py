"""Each knob on two real ranks: it does what it is for, and leaves the training run as it was."""

import pytest
from support import tiny_job
from trial_runs import assert_in_force, assert_same_training, peak, request, run_trials, trace

from autotune.knobs.config import Config
from autotune.records.protocol import Progress
from autotune.trainers import rank_plan
from autotune.trainers.builtin import settings
from autotune.trainers.values.knobs import megatron_values
from autotune.trials.files import progress_path

pytestmark = [pytest.mark.megatron, pytest.mark.slow]

JOB = tiny_job()
PLAIN = Config(micro_batch_size=2)
FULL = Config(micro_batch_size=4, recompute_granularity="full")
TENSOR = PLAIN.but(tensor_model_parallel_size=2, micro_batch_size=4)
PIPELINE = PLAIN.but(pipeline_model_parallel_size=2)
GRAD_OVERLAP = PLAIN.but(overlap_grad_reduce=True, bucket_size=50_000)
OVERLAPS = GRAD_OVERLAP.but(overlap_param_gather=True)
CONFIGS = {
    "plain": PLAIN,
    "mbs1": PLAIN.but(micro_batch_size=1),
    "mbs4": PLAIN.but(micro_batch_size=4),
    "block": FULL.but(recompute_method="block", recompute_num_layers=2),
    "uniform1": FULL.but(recompute_method="uniform", recompute_num_layers=1),
    "uniform2": FULL.but(recompute_method="uniform", recompute_num_layers=2),
    "grad-overlap": GRAD_OVERLAP,
    "overlaps": OVERLAPS,
    "bf16": PLAIN.but(grad_reduce_in_fp32=False),
    "average": PLAIN.but(average_in_collective=True),
    "unsharded": PLAIN.but(use_distributed_optimizer=False),
    "tp": TENSOR,
    "sp": TENSOR.but(sequence_parallel=True),
    "pp": PIPELINE,
    "vpp": PIPELINE.but(virtual_pipeline_model_parallel_size=2),
}
LOST = PLAIN.but(calculate_per_token_loss=True)
PROFILED = {"plain", "grad-overlap", "overlaps", "average", "unsharded", "tp", "sp", "pp", "vpp"}
REHEARSED = {"overlaps", "unsharded", "sp", "vpp"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("knobs")


@pytest.fixture(scope="module")
def runs(root):
    requests = {
        name: request(
            JOB, config, steps=2, measure_memory=True, profile=name in PROFILED, rehearse=name in REHEARSED
        )
        for name, config in CONFIGS.items()
    }
    short = request(
        JOB, Config(), warmup_steps=(1,), timed_steps=(1, 2, 1, 2), measure_memory=True, profile=True
    )
    requests |= {"hopeless": short.but(give_up_above_s=1e-6), "hopeful": short.but(give_up_above_s=1e6)}
    requests["lost"] = request(JOB, LOST, steps=1)

    def losing_a_knob(job, config, software):
        return megatron_values(job, PLAIN if config == LOST else config, software)

    with pytest.MonkeyPatch.context() as patch:
        for module in (rank_plan, settings):
            patch.setattr(module, "megatron_values", losing_a_knob)
        return run_trials(root, requests)


def times(events, *words):
    return [event["ts"] for event in events if all(word in event["name"] for word in words)]


@pytest.mark.parametrize("name", list(CONFIGS)[1:])
def test_every_config_trains_as_the_plain_one_does(runs, name):
    """NeMo#8343: samples have unequal numbers of masked tokens, and `mbs1` and `mbs4` still agree."""
    assert_same_training(runs[name], runs["plain"])


@pytest.mark.parametrize("name", ["block", "uniform1", "uniform2"])
def test_recompute_repeats_the_arithmetic_exactly(runs, name):
    assert_same_training(runs[name], runs["mbs4"], loss=0, grad_norm=0)


def test_gathering_weights_late_does_not_train_on_stale_ones(runs):
    """Megatron-LM#950."""
    assert_same_training(runs["overlaps"], runs["grad-overlap"], loss=0, grad_norm=0)


def test_the_loss_falls_fast_enough_for_a_lost_update_to_show(runs):
    losses = [step.loss for step in runs["plain"][0].steps]
    assert losses[0] - losses[1] > 0.02 * losses[0]
    assert losses[-1] < 0.95 * losses[0]
    assert [step.loss for step in runs["plain"][1].steps] == losses


@pytest.mark.parametrize("name", CONFIGS)
def test_every_knob_is_read_back(runs, name):
    for report in runs[name]:
        assert_in_force(report, CONFIGS[name])


def test_a_knob_that_the_driver_loses_shows_in_what_is_read_back(runs):
    assert runs["lost"][0].effective_config["calculate_per_token_loss"] is False
    with pytest.raises(AssertionError, match="calculate_per_token_loss"):
        assert_in_force(runs["lost"][0], LOST)


def test_a_knob_that_no_object_of_megatrons_shows_is_reported_as_unread(runs):
    report = runs["plain"][0]
    assert {"create_attention_mask_in_dataloader", "optimizer_offload_fraction"} <= set(report.unread_knobs)
    assert report.effective_config["expert_tensor_parallel_size"] == 1  # where the request has a null


def test_recompute_lowers_the_peak_and_larger_groups_lower_it_less(runs):
    """Megatron-LM#1226."""
    assert peak(runs["uniform1"]) < peak(runs["uniform2"]) < peak(runs["mbs4"])
    assert peak(runs["uniform1"]) < peak(runs["block"]) < 0.9 * peak(runs["mbs4"])


def test_bf16_gradients_save_two_bytes_a_parameter(runs):
    saved = peak(runs["plain"]) - peak(runs["bf16"])
    assert saved == pytest.approx(2 * JOB.model.parameters, rel=0.1)


def test_the_distributed_optimizer_halves_its_state(runs):
    """Megatron-LM#637: the moments exist only after an update, and the peak includes them."""
    saved = peak(runs["unsharded"]) - peak(runs["plain"])
    assert saved == pytest.approx(12 * JOB.model.parameters / 2, rel=0.1)
    assert "reduce_scatter" not in runs["unsharded"][0].collectives


def test_activations_grow_with_the_micro_batch_and_shrink_with_model_parallelism(runs):
    assert peak(runs["mbs1"]) < peak(runs["plain"]) < peak(runs["mbs4"])
    assert peak(runs["sp"]) < peak(runs["tp"]) < peak(runs["mbs4"])
    assert peak(runs["pp"]) < peak(runs["plain"])


def test_gradient_overlap_reduces_buckets_during_the_backward_pass(runs, root):
    assert runs["plain"][0].collectives["reduce_scatter"] == 1
    assert runs["grad-overlap"][0].collectives["reduce_scatter"] > 3
    for name, early in (("plain", False), ("grad-overlap", True)):
        events = trace(root / name)
        assert (min(times(events, "c10d::", "reduce_scatter")) < max(times(events, "Backward"))) == early


def test_parameter_overlap_moves_the_gather_into_the_forward_pass(runs, root):
    for name, early in (("grad-overlap", False), ("overlaps", True)):
        events = trace(root / name)
        assert (max(times(events, "c10d::", "allgather")) < min(times(events, "Backward"))) == early


def test_averaging_in_the_collective_saves_a_pass_over_the_gradients(runs, root):
    plain, average = (len(times(trace(root / name), "aten::mul_")) for name in ("plain", "average"))
    assert average == plain - 1


def test_sequence_parallelism_splits_the_layers_all_reduces(runs):
    tensor, sequence = runs["tp"][0].collectives, runs["sp"][0].collectives
    layer_collectives = 4 * JOB.model.num_layers * TENSOR.micro_batches(JOB)
    assert tensor["all_reduce"] - sequence["all_reduce"] >= layer_collectives
    assert sequence["reduce_scatter"] - tensor["reduce_scatter"] >= layer_collectives


def test_interleaving_sends_each_micro_batch_round_the_stages_twice(runs):
    assert [report.pipeline_stage for report in runs["pp"]] == [0, 1]
    assert runs["pp"][0].collectives["send"] == PIPELINE.micro_batches(JOB)
    assert runs["vpp"][0].collectives["send"] == 3 * PIPELINE.micro_batches(JOB)


def test_the_profile_accounts_for_its_step(runs, root):
    report = runs["plain"][0]
    (step,) = (event for event in trace(root / "plain") if event["name"] == "autotune step")
    assert sum(report.profile_s.values()) == pytest.approx(step["dur"] / 1e6, rel=1e-3)
    assert report.profile_s.keys() == {"compute", "communication", "copies", "optimizer", "idle"}
    assert all(seconds > 0 for seconds in report.profile_s.values())


@pytest.mark.parametrize("name", sorted(REHEARSED))
def test_a_rehearsal_evaluates_saves_and_loads(runs, root, name):
    """Megatron-LM#1509."""
    for report in runs[name]:
        assert [(act.name, act.error) for act in report.rehearsals] == [
            ("evaluation", None),
            ("checkpoint save", None),
            ("checkpoint load", None),
        ]
        assert all(act.peak_memory_gib * 2**30 > 6 * JOB.model.parameters for act in report.rehearsals)
    assert not any(path.is_dir() for path in (root / name).iterdir())


def test_steps_run_in_the_requested_order(runs, root):
    """Megatron-LM#60: warm-up is labelled, so that it can be discarded."""
    report = runs["hopeful"][0]
    phases = ["warmup", *["timed"] * 4, "memory", "memory", "profile"]
    assert [step.phase for step in report.steps] == phases
    assert [step.micro_batches for step in report.steps] == [1, 1, 2, 1, 2, 1, 2, 1]
    assert not report.ended_early
    assert report.peak_host_bytes > report.peak_device_bytes
    progress = Progress.model_validate_json(progress_path(root / "hopeful", 1).read_text())
    assert (progress.phase, progress.steps_done) == ("done", len(phases))


def test_a_hopeless_trial_ends_early_on_every_rank_with_its_memory_measured(runs):
    for report in runs["hopeless"]:
        assert report.ended_early
        assert [step.phase for step in report.steps] == ["warmup", "timed", "timed", "memory", "memory"]
    assert peak(runs["hopeless"]) == pytest.approx(peak(runs["hopeful"]), rel=0.01)


def test_a_short_step_has_the_peak_of_a_whole_one(runs):
    assert peak(runs["hopeful"]) == pytest.approx(peak(runs["mbs1"]), rel=0.01)


def test_meta_tensors_have_the_peak_of_real_ranks(runs, tmp_path):
    """This holds if activations make the peak. Otherwise gloo's extra copy of the gradients does."""
    cases = {"plain": 0, "uniform2": 0, "sp": 1, "vpp": 1}
    requests = {
        name: request(JOB, CONFIGS[name], steps=2, meta=True, meta_rank=rank) for name, rank in cases.items()
    }
    for name, reports in run_trials(tmp_path, requests).items():
        assert peak(reports) == pytest.approx(runs[name][cases[name]].peak_allocated_bytes, rel=0.01)
