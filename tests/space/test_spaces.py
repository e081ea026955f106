import numpy as np
import pytest
from support import tiny_job

from autotune.errors import InputError
from autotune.job.loading import make_job
from autotune.job.software import Software, plain_torch
from autotune.knobs.config import KNOBS, Config
from autotune.space import legal
from autotune.space.legal import legal_configs
from autotune.space.rules import violations
from autotune.space.space import Space, load_space, parse_fixes


def configs(job, space, software=None):
    table = legal_configs(job, software or Software(), space).table
    return [table.config(row) for row in range(len(table))]


def written(tmp_path, text):
    (tmp_path / "space.yaml").write_text(text)
    return load_space(str(tmp_path / "space.yaml"))


@pytest.fixture(scope="module")
def flagship():
    return legal_configs(make_job("esm2-15b", 8), Software(), load_space("default"))


def test_the_default_space_searches_every_knob_that_is_not_held():
    space = load_space("DEFAULT")
    assert {name for name in KNOBS if space.listing(name) == "auto"} == {
        n for n, k in KNOBS.items() if not k.held
    }


def test_every_config_of_a_space_is_legal_and_distinct():
    job = tiny_job(gpus=4, global_batch_size=4, family="llama", add_bias_linear=False, num_layers=2)
    found = configs(job, load_space("default"))
    assert len(set(found)) == len(found) > 1000
    assert not any(violations(job, Software(), found[row]) for row in range(0, len(found), 37))


def test_context_parallelism_stays_off_for_a_masked_model_and_says_why(flagship):
    """TransformerEngine#2052"""
    assert (flagship.table.cp == 1).all()
    assert any("padding mask" in reason for reason in flagship.exclusions)


def test_no_trial_is_wasted_on_selective_recompute_that_saves_nothing_or_never_ends(flagship):
    """Megatron-LM#464"""
    assert not flagship.table.equals("recompute_granularity", "selective").any()
    assert any("core_attn saves nothing" in reason for reason in flagship.exclusions)
    assert any("never finishes" in reason for reason in flagship.exclusions)


def test_offload_never_meets_a_pipeline_or_recompute(flagship):
    offloading = flagship.table.take(flagship.table["cpu_offloading_num_layers"] > 0)
    assert len(offloading)
    assert (offloading.pp == 1).all()
    assert offloading.equals("recompute_granularity", None).all()


def test_software_without_transformer_engine_drops_its_knobs_with_the_reason():
    found = legal_configs(tiny_job(), plain_torch("cpu"), load_space("default"))
    table, exclusions = found.table, found.exclusions
    assert not (table["cpu_offloading_num_layers"].any() or table["tp_comm_overlap"].any())
    assert sum("needs Transformer Engine" in reason for reason in exclusions) == 2


@pytest.mark.parametrize(("gpu", "skips"), [("a100", True), ("h100-pcie", True), ("h100", False)])
def test_tensor_overlap_does_without_multicast_where_there_is_none(gpu, skips):
    config = Config(tensor_model_parallel_size=2, sequence_parallel=True, tp_comm_overlap=True)
    assert ("UB_SKIPMC" in config.env(make_job("esm2-15b", 8, gpu_type=gpu))) == skips


def test_micro_batches_are_not_only_powers_of_two():
    table = legal_configs(
        make_job("esm2-8m", 2, global_batch_size=24), Software(), load_space("default")
    ).table
    assert set(np.unique(table.mbs[table.dp == 2])) == {1, 2, 3, 4, 6, 12}


def test_knobs_with_no_effect_do_not_multiply_the_configs():
    idle = (
        "overlap_grad_reduce",
        "overlap_param_gather",
        "average_in_collective",
        "use_distributed_optimizer",
    )
    space = Space("idle", dict.fromkeys((*idle, "bucket_size", "sequence_parallel"), "auto"))
    assert configs(tiny_job(gpus=1), space) == [Config()]


def test_a_listed_value_yields_where_it_cannot_act_but_a_fixed_one_always_holds():
    space = Space("s", {"tensor_model_parallel_size": (1, 2), "sequence_parallel": (True,)})
    parallel = Config(tensor_model_parallel_size=2, sequence_parallel=True)
    assert configs(tiny_job(), space) == [Config(), parallel]
    assert configs(tiny_job(), space.fix({"sequence_parallel": True})) == [parallel]


def test_a_fixed_value_is_kept_even_where_it_gains_nothing():
    fixed = parse_fixes(["recompute_granularity=selective", "average_in_collective=true"])
    assert configs(tiny_job(gpus=1), Space("s", {"recompute_modules": "auto"}, fixed))[0] == Config(**fixed)


def test_a_space_as_people_write_it(tmp_path):
    space = written(
        tmp_path,
        "Knobs:\n  Micro-Batch-Size: [1, '2', 2.0]\n  recompute_granularity: [None, FULL]\n"
        "  recompute_method: block\n  recompute_num_layers: 2\n",
    )
    block = Config(recompute_granularity="full", recompute_method="block", recompute_num_layers=2)
    assert configs(tiny_job(), space) == [
        c.but(micro_batch_size=n) for n in (1, 2) for c in (Config(), block)
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("knobs: {micro_batchsize: 1}", "Did you mean 'micro_batch_size'"),
        ("knob: {}", "Did you mean 'knobs'"),
        ("knobs: {recompute_method: blok}", "Did you mean 'block'"),
        ("knobs: {micro_batch_size: []}", "from 1 to"),
        ("knobs: {micro_batch_size: [1.5]}", "whole number"),
        ("knobs: {micro_batch_size: [true]}", "whole number"),
        ("knobs: {sequence_parallel: maybe}", "true or false"),
        ("format: 2\nknobs: {}", "Upgrade"),
    ],
)
def test_bad_spaces(tmp_path, text, complaint):
    with pytest.raises(InputError, match=complaint):
        written(tmp_path, text)


def test_an_empty_space_names_the_rule_that_emptied_it():
    with pytest.raises(InputError, match="must divide the 20 attention heads"):
        configs(make_job("esm2-8m", 8), load_space("default").fix({"tensor_model_parallel_size": 8}))


@pytest.mark.parametrize(
    ("limit", "what"), [("MAX_ROWS", "configs"), ("MAX_OPTIONS", "pass or optimizer options")]
)
def test_a_space_past_the_limit_is_refused(monkeypatch, limit, what):
    monkeypatch.setattr(legal, limit, 100)
    with pytest.raises(InputError, match=f"limit of 100 {what}"):
        configs(tiny_job(), load_space("default"))


@pytest.mark.parametrize(
    ("name", "stages", "label"),
    [
        ("llama3-405b", 8, "pp8 mbs1 split:embedding split:loss"),
        ("esm2-650m", 2, "pp2 mbs1 split:loss"),
        ("esm2-650m", 4, "pp4 mbs1 first:8 last:7"),
        ("esm2-15b", 8, "pp8 mbs1"),
    ],
)
def test_stages_that_do_not_divide_the_layers_get_one_balanced_split(name, stages, label):
    splits = {knob.name: "auto" for knob in KNOBS.values() if knob.balanced and knob.kind != "text"}
    (config,) = configs(make_job(name, 8), Space("s", splits, {"pipeline_model_parallel_size": stages}))
    assert str(config) == label


def test_the_users_own_split_is_searched_beside_the_even_one():
    own = Config(
        pipeline_model_parallel_size=4,
        num_layers_in_first_pipeline_stage=2,
        num_layers_in_last_pipeline_stage=2,
    )
    space = Space(
        "s",
        {k.name: "auto" for k in KNOBS.values() if k.balanced and k.kind != "text"},
        {"pipeline_model_parallel_size": 4},
    )
    assert set(configs(make_job("gpt2", 8), space.around(own))) == {
        own,
        Config(pipeline_model_parallel_size=4),
    }


def test_a_held_value_stays_wherever_it_is_legal_and_rules_out_no_layout():
    held = {"attention_backend": "unfused", "num_distributed_optimizer_instances": 2}
    found = configs(tiny_job(), Space("s", {"tensor_model_parallel_size": "auto"}).holding(held))
    assert found == [Config(**held), Config(tensor_model_parallel_size=2, attention_backend="unfused")]


def test_a_space_can_name_a_held_knob_and_say_what_the_others_do(tmp_path):
    space = written(tmp_path, "knobs: {attention_backend: [auto, Flash]}\nothers: baseline")
    found = configs(tiny_job(), space.around(Config(micro_batch_size=2)))
    assert [(config.micro_batch_size, config.attention_backend) for config in found] == [
        (2, "auto"),
        (2, "flash"),
    ]
    with pytest.raises(InputError, match="Did you mean 'auto'"):
        written(tmp_path, "others: autto")


@pytest.mark.parametrize(
    ("precision", "asked"),
    [
        ("fp8", {"optimizer_cpu_offload": True}),
        ("fp8", {"optimizer_offload_fraction": 0.5}),
        ("fp8", {"use_distributed_optimizer": False}),
        ("nvfp4", {"overlap_cpu_optimizer_d2h_h2d": True}),
    ],
)
def test_a_fixed_knob_is_searched_though_another_knob_s_usual_value_rules_it_out(precision, asked):
    job = make_job("llama3-8b", 2, gpu_type="b200", precision=precision, global_batch_size=2)
    gather = "fp8_param_gather" if precision == "fp8" else "fp4_param_gather"
    space = load_space("default")
    assert legal_configs(job, Software(), space).updates.table[gather].any()

    found = legal_configs(job, Software(), space.fix(asked))
    assert all(found.updates.table.equals(name, value).all() for name, value in asked.items())
    assert len(found) >= len(legal_configs(job, Software(), space.fix(asked | {gather: False})))
    for config in map(found.table.config, range(0, len(found), len(found) // 10)):
        assert violations(job, Software(), config) == []


def test_fixed_knobs_that_rule_each_other_out_are_still_refused():
    job = make_job("llama3-8b", 2, precision="fp8", global_batch_size=2)
    space = load_space("default").fix({"optimizer_cpu_offload": True, "fp8_param_gather": True})
    with pytest.raises(InputError, match="only under delayed scaling"):
        legal_configs(job, Software(), space)
