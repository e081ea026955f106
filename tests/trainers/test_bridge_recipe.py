"""bridge.yaml changes the knobs of a recipe, and nothing else."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import distributions

import pytest
import real_bridge
import yaml
from export_cases import best_of, read
from own_script import copy_project
from support import needs_te_standin, tiny_job

from autotune.capture.run import capture
from autotune.errors import InputError
from autotune.job.loading import make_job
from autotune.job.lora import Lora
from autotune.knobs.config import Config
from autotune.models.presets import LLAMA, Preset
from autotune.trainers.draft import flattened
from autotune.trainers.export import export

BRIDGE = "megatron.bridge."
PRESET = {"bf16": True, "fp8": "hybrid", "fp8_recipe": "delayed", "fp8_param_gather": True, "fp8_margin": 2}
PRESET |= {"fp8_amax_history_len": 1024, "num_layers_at_end_in_bf16": 14, "a_later_field": "${oc.env:HOME}"}
PRESET |= {"grad_reduce_in_fp32": True, "autocast_dtype": {"_target_": "torch.bfloat16", "_call_": False}}


def saved(model=None, **sections):
    shape = {"num_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 1000, "bf16": True}
    shape |= {"seq_length": 512, "position_embedding_type": "rope", "pipeline_model_parallel_size": 1}
    document = {
        "_target_": BRIDGE + "training.config.ConfigContainer",
        "model": shape | {"_target_": BRIDGE + "models.gpt_provider.GPTModelProvider"} | (model or {}),
        "train": {"micro_batch_size": 2, "global_batch_size": 64},
        "ddp": {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True},
    }
    return yaml.safe_dump(document | sections)


def exported(run, target="bridge", *, from_model=False, precision=None, **knobs):
    """Returns the run's export. With `from_model`, it is as if the user gave only --model and --precision."""
    model = run.model.but(details=run.model.details.but(recipe=None)) if from_model else run.model
    usual = Preset(model, run.seq_length, run.global_batch_size)
    job = make_job(usual, real_bridge.GPUS, gpu_type="b200", precision=precision or run.precision)
    return export(best_of(job, run.config.but(**knobs), () if from_model else run.arguments), target).text


def test_every_field_of_the_users_precision_is_repeated(tmp_path):
    run = read(tmp_path, saved(mixed_precision=PRESET))
    written = yaml.safe_load(exported(run, grad_reduce_in_fp32=False))["mixed_precision"]
    expected = PRESET | {"grad_reduce_in_fp32": False, "a_later_field": r"\${oc.env:HOME}"}
    assert {name: written[name] for name in PRESET} == expected

    in_bf16 = yaml.safe_load(exported(run, precision="bf16", fp8_param_gather=False))["mixed_precision"]
    assert (in_bf16["fp8"], in_bf16["fp8_param_gather"], in_bf16["fp8_margin"]) == (None, False, 2)


def test_a_recipe_without_the_two_objects_is_given_none(tmp_path):
    assert not {"mixed_precision", "comm_overlap"} & set(yaml.safe_load(exported(read(tmp_path, saved()))))


def test_an_unknown_quantized_preset_is_never_built_anew(tmp_path):
    text = exported(read(tmp_path, saved(mixed_precision=PRESET)), from_model=True)
    assert "_target_" not in yaml.safe_load(text)["mixed_precision"]
    assert "config.mixed_precision = get_mixed_precision_config(" in text


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ({"rope_scaling": True, "rope_scaling_factor": 32.0}, "--use-rope-scaling --rope-scaling-factor 32"),
        ({"seq_len_interpolation_factor": 2.0}, "--rotary-seq-len-interpolation-factor 2"),
        ({"position_embedding_type": "yarn", "yarn_rotary_scaling_factor": 4.0}, "--rotary-scaling-factor 4"),
        ({"layernorm_zero_centered_gamma": True}, "--apply-layernorm-1p"),
    ],
)
def test_a_bridge_models_settings_reach_megatron_lm(tmp_path, model, flags):
    assert flags in " ".join(exported(read(tmp_path, saved(model)), "megatron-lm").split())


@pytest.mark.parametrize(
    "model",
    [
        {"softmax_scale": 0.1},
        {"activation_func": {"_target_": "torch.nn.functional.relu"}},
        {"transformer_layer_spec": {"_target_": "my_layers.spec"}},
    ],
)
def test_those_that_it_has_no_flag_for_are_refused_by_name(tmp_path, model):
    run = read(tmp_path, saved(model))
    assert exported(run)
    with pytest.raises(InputError, match=next(iter(model))):
        exported(run, "megatron-lm")


def with_real_bridge(test):
    """Importing Bridge takes half a minute, and needs packages that CI does not install."""
    installed = any(distributions(name="megatron-bridge"))
    skip = pytest.mark.skipif(not installed, reason="needs megatron-bridge on the path")
    return pytest.mark.extended(pytest.mark.megatron(needs_te_standin(skip(test))))


@pytest.fixture(scope="module")
def bridge():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(int).result()  # Started now, its process is not taken for one that a test left behind.
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@with_real_bridge
def test_trials_start_with_the_recipes_variables_that_cuda_reads_once(tmp_path, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_TE_STANDIN")
    script = copy_project(tmp_path) / "pretrain_bridge.py"
    setting = "config.env_vars = {'PYTORCH_CUDA_ALLOC_CONF': 'expandable_segments:True'}\n"
    script.write_text(script.read_text().replace("if sys.argv[1:]:", setting + "if sys.argv[1:]:"))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "1", script.name]
    captured = capture(command, cwd=str(script.parent))
    assert captured.env["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"


def changed(before, after):
    """The paths whose values differ. The fraction is a knob, and nothing reads it without offload."""
    old, new = (flattened(yaml.safe_load(text)) for text in (before, after))
    paths = {path for path in old | new if old.get(path) != new.get(path)}
    return paths - {"optimizer.optimizer_offload_fraction"}


MICRO_BATCH = {"train.micro_batch_size", "validation.eval_micro_batch_size"}
# What a new overlap object spells out, or sets where there is no pipeline to read it.
OF_OVERLAP = {
    "ddp.bucket_size",
    "ddp.delay_wgrad_compute",
    "model.batch_p2p_comm",
    "model.wgrad_deferral_limit",
}


@with_real_bridge
def test_real_bridge_keeps_every_preset(bridge, tmp_path):
    for name in bridge(real_bridge.presets):
        recipe = f"config.mixed_precision = {name!r}"
        before = bridge(real_bridge.completed, recipe)
        run = read(tmp_path, before, real_bridge.GPUS)
        assert exported(run, "megatron-lm")  # a stock provider has no field that is unknown

        # Trials, and scripts that were written for an earlier export, make only the merge's own call.
        after = bridge(real_bridge.completed, recipe, exported(run, micro_batch_size=2), False)
        assert changed(before, after) == MICRO_BATCH, name

        text = exported(run, from_model=True, micro_batch_size=2)
        paths = changed(before, bridge(real_bridge.completed, recipe, text))
        assert {path for path in paths if not path.startswith("comm_overlap.")} == MICRO_BATCH | OF_OVERLAP, (
            name
        )
        if run.precision != "bf16":
            with pytest.raises(AttributeError, match="'dict' object has no attribute 'finalize'"):
                bridge(real_bridge.completed, recipe, text, False)


@with_real_bridge
@pytest.mark.parametrize(
    "recipe",
    [
        "config.mixed_precision = None; config.model.bf16 = config.optimizer.bf16 = True; "
        "config.model.fp8_margin = 3",
        "config.mixed_precision = bf16_mixed(); config.mixed_precision.autocast_dtype = torch.bfloat16",
        "config.model.tp_comm_bootstrap_backend = 'gloo'; config.ddp.align_param_gather = True",
        "config.model.tensor_model_parallel_size = 2; config.model.sequence_parallel = True; "
        "config.comm_overlap = CommOverlapConfig(tp_comm_overlap=True, tp_comm_bootstrap_backend='gloo', "
        "tp_comm_overlap_cfg=userbuffers_bf16_h100_h8192_tp4_mbs1_seqlen8192, overlap_grad_reduce=True, "
        "overlap_param_gather=True, bucket_size=1000000)",
    ],
)
def test_real_bridge_is_left_as_it_was_by_the_baselines_export(bridge, tmp_path, recipe):
    before = bridge(real_bridge.completed, recipe)
    text = exported(read(tmp_path, before, real_bridge.GPUS))
    assert not changed(before, bridge(real_bridge.completed, recipe, text))


@with_real_bridge
def test_real_bridge_overlaps_sends_without_an_overlap_object(bridge, tmp_path):
    run = read(tmp_path, bridge(real_bridge.completed, ""), real_bridge.GPUS)
    knobs = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    text = exported(run, overlap_grad_reduce=True, overlap_param_gather=True, **knobs)
    after = yaml.safe_load(bridge(real_bridge.completed, "", text))
    assert (after["model"]["overlap_p2p_comm"], after["model"]["batch_p2p_comm"]) == (True, False)
    assert after["ddp"]["overlap_grad_reduce"] and after["optimizer"]["overlap_param_gather"]


@with_real_bridge
def test_real_bridge_takes_the_lora_and_the_rows(bridge):
    def merged(recipe, config=None, **job):
        job = make_job(Preset(tiny_job(**LLAMA, vocab_size=256).model, 64, 8), real_bridge.GPUS, **job)
        return bridge(partial(real_bridge.fine_tuning, **recipe), export(best_of(job, config), "bridge").text)

    targets = ["linear_qkv", "linear_fc2"]
    lora = Lora(rank=8, targets=targets)
    found = merged({"alpha": 5}, Config(context_parallel_size=2), lora=lora, packed=True)
    assert found == {"lora": ("LoRA", 8, 5, targets), "row": (64, 4), "packs": True}
    found = merged({}, Config(micro_batch_size=2), lora=lora)
    assert found == {"lora": ("LoRA", 8, 32, targets), "row": None, "packs": False}
    assert merged({"packs": False}, packed=True) == {"lora": None, "row": (64, 1), "packs": True}
