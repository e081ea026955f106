"""Each trainer's export, with a test for each way in which its launcher overwrites a setting."""

import ast

import pytest
import yaml
from export_cases import ESM, JOBS, LLAMA, MUON, best_of, read, sample, sourced

from autotune.errors import InputError
from autotune.job.software import plain_torch
from autotune.trainers.export import export, target_rules

FULL = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 5}


def flags(job=LLAMA, **knobs):
    return sourced(export(best_of(job, **knobs), "megatron-lm").text)[0]


def keys(target, job=LLAMA, **knobs):
    """The export's settings by their dotted paths."""
    text = export(best_of(job, **knobs), target).text
    if target == "nemo2":
        (function,) = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
        literal = [n for n in function.body if isinstance(getattr(n, "value", None), ast.Constant | ast.List)]
        return {
            ast.unparse(node.targets[0]).removeprefix("recipe."): ast.literal_eval(node.value)
            for node in literal[1:-1]
        }

    def flatten(tree, prefix=""):
        for key, value in tree.items():
            yield from (
                flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
            )

    return dict(flatten(yaml.safe_load(text)))


@pytest.mark.parametrize("name", JOBS)
def test_reading_an_export_back_gives_the_same_job_and_config(name, tmp_path):
    job = JOBS[name]
    for config in sample(name):
        run = read(tmp_path, export(best_of(job, config), "megatron-lm").text)
        assert run.config == config
        assert not run.warnings
        for field in type(job).model_fields.keys() - {"gpu_type", "precision", "fp8_recipe", "correction"}:
            assert getattr(run, field) == getattr(job, field)
        assert run.precision == job.precision_name


def test_megatron_lm_undoes_the_fp32_gradients_that_bf16_implies():
    assert "--grad-reduce-in-bf16" in flags(grad_reduce_in_fp32=False)
    assert "--grad-reduce-in-bf16" not in flags(grad_reduce_in_fp32=True)


def test_megatron_lm_never_gets_the_flag_that_overrides_the_granularity():
    """Megatron-LM#1487"""
    for knobs in (FULL, {"recompute_granularity": "selective", "recompute_modules": ("mlp",)}):
        words = flags(**knobs)
        assert "--recompute-activations" not in words
        assert words[words.index("--recompute-granularity") + 1] == knobs["recompute_granularity"]


def test_megatron_lm_offloads_by_count_alone():
    assert [word for word in flags(cpu_offloading_num_layers=3) if "offload" in word] == [
        "--cpu-offloading-num-layers"
    ]
    assert not [word for word in flags(pipeline_model_parallel_size=2) if "offload" in word]


def test_the_environment_goes_with_the_flags():
    split = best_of(tensor_model_parallel_size=2)
    assert sourced(export(split, "megatron-lm").text)[1] == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    assert sourced(export(split.but(env={}), "megatron-lm").text)[1] == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    assert sourced(export(best_of(), "megatron-lm").text)[1] == {}


@pytest.mark.parametrize(("target", "place"), [("bridge", "mixed_precision"), ("nemo2", "trainer.plugins")])
@pytest.mark.parametrize("fp32", [False, True])
def test_gradient_precision_is_on_the_precision_object(target, place, fp32):
    """Megatron-Bridge#5365, bionemo-framework#520"""
    assert keys(target, grad_reduce_in_fp32=fp32)[f"{place}.grad_reduce_in_fp32"] is fp32


@pytest.mark.parametrize("target", ["bridge", "nemo2"])
def test_the_overlap_object_gets_explicit_values_and_a_numeric_bucket(target):
    off = keys(target)
    for name in ("overlap_grad_reduce", "overlap_param_gather", "tp_comm_overlap"):
        assert off[f"comm_overlap.{name}"] is False
    assert keys(target, overlap_grad_reduce=True)["comm_overlap.bucket_size"] == 40_000_000
    assert keys(target, overlap_grad_reduce=True, bucket_size=10**7)["comm_overlap.bucket_size"] == 10**7
    wide = LLAMA.but(gpus=128, global_batch_size=128)
    assert keys(target, wide, overlap_grad_reduce=True)["comm_overlap.bucket_size"] == 128_000_000


def test_bridge_gets_both_copies_of_what_either_turns_on():
    settings = keys("bridge", use_distributed_optimizer=False)
    for name in ("use_distributed_optimizer", "overlap_param_gather"):
        assert settings[f"ddp.{name}"] is settings[f"optimizer.{name}"] is False


def test_bridge_gets_objects_where_recipes_hold_a_name_or_nothing():
    settings = keys("bridge")
    assert settings["mixed_precision._target_"].endswith(".MixedPrecisionConfig")
    assert settings["comm_overlap._target_"].endswith(".CommOverlapConfig")


def test_bridge_says_that_its_environment_does_not_replace_the_scripts():
    assert keys("bridge", tensor_model_parallel_size=2)["env_vars.CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert "never replaces" in export(best_of(tensor_model_parallel_size=2), "bridge").text


def test_nemo2_gets_the_layout_on_the_strategy_and_sharding_on_the_optimizer():
    settings = keys("nemo2", tensor_model_parallel_size=2, use_distributed_optimizer=False)
    assert settings["trainer.strategy.tensor_model_parallel_size"] == 2
    assert settings["trainer.strategy.context_parallel_size"] == 1  # the Llama 3 recipe's own is 2
    assert settings["optim.config.use_distributed_optimizer"] is False


@pytest.mark.parametrize(
    ("target", "place"), [("bridge", "model"), ("nemo2", "model.config"), ("nemo1", "model")]
)
def test_no_offload_is_false_and_zero(target, place):
    """Megatron-Bridge#2992"""
    for knobs, expected in (({"pipeline_model_parallel_size": 2}, 0), ({"cpu_offloading_num_layers": 4}, 4)):
        settings = keys(target, **knobs)
        assert settings[f"{place}.cpu_offloading"] is bool(expected)
        assert settings[f"{place}.cpu_offloading_num_layers"] == expected


def test_nemo1_uses_its_own_names_and_undoes_its_own_defaults():
    settings = keys("nemo1", **FULL)
    names = ("granularity", "method", "num_layers")
    assert [settings[f"model.activations_checkpoint_{name}"] for name in names] == ["full", "block", 5]
    assert not [name for name in names if f"model.recompute_{name}" in settings]
    assert settings["model.optim.name"] == "mcore_distributed_optim"
    assert settings["model.optim.average_in_collective"] is False
    assert settings["model.optim.grad_sync_dtype"] == "fp32"
    assert keys("nemo1", grad_reduce_in_fp32=False)["model.optim.grad_sync_dtype"] == "bf16"


def test_bionemo_keeps_the_global_batch_and_undoes_its_own_defaults():
    def words(**knobs):
        return " ".join(sourced(export(best_of(ESM, **knobs), "bionemo").text, "TRAIN_ESM2_ARGS")[0])

    plain = words(tensor_model_parallel_size=2, micro_batch_size=8)
    assert "--accumulate-grad-batches 64" in plain  # 2048 = 8 x 4 replicas x 64
    switches = (
        "--grad-reduce-in-fp32 --no-overlap-grad-reduce --no-overlap-param-gather --no-average-in-collective"
    )
    assert switches in plain
    on = dict.fromkeys(("overlap_grad_reduce", "overlap_param_gather", "average_in_collective"), True)
    assert not set(switches.split()) & set(words(grad_reduce_in_fp32=False, **on).split())


def test_muon_is_spelled_with_what_batching_needs():
    line = " ".join(flags(MUON, muon_ns_batch_size=4))
    assert "--optimizer muon --muon-tp-mode layer_sharded --muon-no-split-qkv" in line
    assert "--muon-ns-batch-size 4" in line and "--use-distributed-optimizer" in line
    settings = keys("bridge", MUON, muon_ns_batch_size=4)
    assert (settings["optimizer.muon_ns_batch_size"], settings["optimizer.muon_split_qkv"]) == (4, False)
    assert "0.20.1" in export(best_of(MUON), "bridge").warnings[0]
    for target in ("megatron-lm", "bridge"):  # older releases reject what they do not know
        assert "muon" not in export(best_of(), target).text


@pytest.mark.parametrize(
    ("target", "knobs", "named"),
    [
        ("bionemo", FULL, "recompute_granularity=full, recompute_method=block"),
        ("bionemo", {"cpu_offloading_num_layers": 2}, "cpu_offloading_num_layers=2"),
        ("bionemo", {"tensor_model_parallel_size": 2, "sequence_parallel": True}, "sequence_parallel=true"),
        ("nemo1", {"use_distributed_optimizer": False}, "use_distributed_optimizer=false"),
        ("bridge", {"overlap_param_gather": True}, "overlap_param_gather needs"),
    ],
)
def test_what_a_trainer_cannot_express_is_an_error_that_names_the_knob(target, knobs, named):
    with pytest.raises(InputError, match=named):
        export(best_of(ESM, **knobs), target)


@pytest.mark.parametrize(
    ("target", "job", "reason"),
    [
        ("bionemo", LLAMA, "only ESM-2"),
        ("bionemo", ESM.but(model=ESM.model.but(vocab_size=64)), "vocab_size"),
        ("nemo1", JOBS["bert"], "BERT"),
        ("nemo1", MUON, "Muon"),
        ("nemo2", MUON, "Muon"),
        ("nemo3", LLAMA, "Unknown trainer"),
    ],
)
def test_a_trainer_that_cannot_run_the_job_says_so_before_the_search(target, job, reason):
    with pytest.raises(InputError, match=reason):
        target_rules(target, job)


def test_a_config_tuned_without_transformer_engine_says_so_and_keeps_its_fusions_off():
    exported = export(best_of(software=plain_torch("cuda")), "megatron-lm")
    assert "without Transformer Engine" in exported.warnings[0]
    assert "--no-gradient-accumulation-fusion" in sourced(exported.text)[0]


def test_an_environment_name_cannot_carry_a_command():
    with pytest.raises(InputError, match="not the name of an environment variable"):
        export(best_of().but(env={"A=1; touch ran; B": "1"}), "megatron-lm")
