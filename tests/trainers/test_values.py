"""Typed values: every source gives the same ones, and each knob's side effects reach every trainer."""

import pytest
import yaml
from export_cases import DEEPSEEK, LLAMA, USER_FLAGS, best_of, read, sourced

from autotune.errors import InputError
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.trainers.arguments import joined
from autotune.trainers.builtin.settings import builtin_settings, users_optimizer
from autotune.trainers.captured import Captured
from autotune.trainers.export import export
from autotune.trainers.read import checkpoint_of_script, read_captured
from autotune.trainers.values.flags import from_fields, parse, spell_all
from autotune.trainers.values.settings import KEYS

VALUES = {
    "num_moe_experts": 8,
    "moe_layer_freq": (0, 1, 1),
    "window_size": (127, 0),
    "layernorm_epsilon": 1e-6,
    "add_bias_linear": False,
    "bucket_size": 5000,
    "hierarchical_context_parallel_sizes": (2, 4),
    "fp8": "e4m3",
}


def test_a_command_line_and_parsed_arguments_give_the_same_values():
    words = (
        "--num-experts 8 --moe-layer-freq [0]+[1]*2 --window-size 127,0 --norm-epsilon=1e-6 --fp8-format e4m3"
    )
    words += " --disable-bias-linear --ddp-bucket-size 5e3 --hierarchical-context-parallel-sizes 2 4"
    parsed = {"num_experts": 8, "moe_layer_freq": [0, 1, 1], "window_size": [127, 0], "norm_epsilon": 1e-6}
    parsed |= {"add_bias_linear": False, "ddp_bucket_size": 5000, "fp8": "e4m3", "load": None}
    parsed |= {"hierarchical_context_parallel_sizes": [2, 4]}
    assert parse(words.split()) == from_fields(parsed) == parse(joined(spell_all(VALUES))) == VALUES


def test_a_folder_called_none_is_a_folder():
    assert from_fields({"load": "None", "save": None}) == {"load": "None"}


def test_a_fields_name_is_not_taken_for_its_flag():
    assert "--num-moe-experts" not in KEYS
    assert parse(["--num-moe-experts", "8", "--bucket-size", "5"]) == {}


@pytest.mark.parametrize("order", [1, -1])
def test_a_forks_name_yields_to_megatrons(order):
    flags = [("--intermediate-size", "1"), ("--ffn-hidden-size", "2")][::order]
    assert parse(joined(flags)) == {"ffn_hidden_size": 2}


def test_a_stored_value_of_another_type_is_an_error_only_where_it_is_needed():
    words = ["--num-experts", "8", "8", "--lr", "$LR", "--micro-batch-size", "2"]
    assert parse(words)["micro_batch_size"] == 2
    with pytest.raises(InputError, match="--lr takes a number"):
        users_optimizer(words)


@pytest.mark.parametrize(("fsdp", "reused"), [(False, True), (True, False)])
def test_every_trainer_reuses_the_gradient_buffer_under_the_same_rule(fsdp, reused):
    job = LLAMA.but(precision="mxfp8", gpu=DEEPSEEK.gpu, gpu_type=DEEPSEEK.gpu_type)
    config, key = Config(fp8_param_gather=True, use_megatron_fsdp=fsdp), "reuse_grad_buf_for_mxfp8_param_ag"
    words, _ = sourced(export(best_of(job, config), "megatron-lm").text)
    assert (key in parse(words)) is reused
    assert yaml.safe_load(export(best_of(job, config), "bridge").text)["mixed_precision"][key] is reused
    settings = builtin_settings(job, config, Software())
    assert settings["ddp"][key] is settings["optimizer"][key] is reused


def captured(typed, **derived):
    words = (USER_FLAGS + typed).split()
    places = {
        "python": "python",
        "cwd": "/",
        "script": "train.py",
        "megatron_folder": "",
        "megatron_version": "",
    }
    facts = {"arguments": words, "typed": words, "values": parse(words) | derived, "flags": list(KEYS)}
    return Captured(trainer="megatron-lm", env={}, own_layers={}, gpus=8, gpus_per_node=8, **places, **facts)


def test_only_a_dropped_flag_that_was_typed_gets_a_warning():
    def warnings(script):
        return " ".join(read_captured(script, None, None)[0].warnings)

    assert "--distribute-saved-activations" in warnings(captured("--distribute-saved-activations"))
    assert "--cp-comm-type" in warnings(captured("--cp-comm-type p2p a2a"))
    assert not warnings(captured("", distribute_saved_activations=True))


def test_a_muon_checkpoint_has_the_runs_own_optimizer_and_not_the_baselines():
    script = captured("--optimizer muon --load s3://bucket/run")
    run, _ = read_captured(script, None, None)
    assert run.config.use_distributed_optimizer
    assert not checkpoint_of_script(script, run, in_container=False).config.use_distributed_optimizer


def test_an_unmodelled_run_is_refused_before_its_unknown_recompute_module(tmp_path):
    with pytest.raises(InputError, match="this architecture"):
        read(tmp_path, USER_FLAGS + "--experimental-attention-variant dsv4_hybrid --recompute-modules mhc")
