"""Reading the config that Megatron-Bridge saves. Megatron's own classes and YAML writer make the file."""

import dataclasses
import sys

import pytest
import yaml
from export_cases import BRIDGE, JOBS, bridge_config, read, sample
from support import in_process

from autotune.errors import InputError
from autotune.job.software import Software
from autotune.models.presets import preset
from autotune.trainers.builtin.settings import builtin_settings

HYBRID = {"_target_": BRIDGE + "HybridModelProvider", "hybrid_layer_pattern": "M-*|-"}


@pytest.mark.megatron
@pytest.mark.skipif(sys.version_info < (3, 12), reason="the writer ships with the releases for Python 3.12")
@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_megatrons_own_configs_read_back(tmp_path, name, monkeypatch):
    from megatron.training.config.container import ConfigContainerBase
    from megatron.training.config.yaml_utils import safe_yaml_representers

    from autotune.trials.builtin import configs

    # Their checks ask for Transformer Engine and a GPU.
    for holder in (configs.TransformerConfig, configs.MLATransformerConfig, configs.OptimizerConfig):
        monkeypatch.setattr(holder, "__post_init__", lambda self: None)
    job = JOBS[name]
    for config in sample(name, "bridge"):
        settings = builtin_settings(job, config, Software())
        model, ddp, optimizer = map(
            ConfigContainerBase._convert_value_to_dict, configs.megatron_configs(settings)
        )
        provider = (
            "vocab_size",
            "share_embeddings_and_output_weights",
            "position_embedding_type",
            "rotary_base",
        )
        model |= {field: settings["model"][field] for field in provider}
        model |= {"seq_length": job.seq_length, "_target_": BRIDGE + "models.mla_provider.MLAModelProvider"}
        document = yaml.safe_load(bridge_config()) | {"model": model, "ddp": ddp, "optimizer": optimizer}
        document["train"] = {"micro_batch_size": config.micro_batch_size, "global_batch_size": 64}
        with safe_yaml_representers():
            run = read(tmp_path, yaml.safe_dump(document))
        assert (run.model.parameters, run.precision) == (job.model.parameters, job.precision_name)
        assert dataclasses.asdict(run.config) == dataclasses.asdict(config)


def test_a_saved_config_or_a_log_gives_the_job_and_a_bridge_export(tmp_path):
    layout = [["embedding", "decoder"], ["decoder"], ["decoder"], ["decoder", "loss"]]
    precision = {"bf16": True, "fp8": "e4m3", "fp8_recipe": "tensorwise", "grad_reduce_in_fp32": False}
    text = bridge_config({"pipeline_model_parallel_layout": layout}, mixed_precision=precision)
    run = read(
        tmp_path, f"started: now\n------- Task Configuration -------\n{text}-----------\n[rank 0] step: 1: 2"
    )
    assert run == read(tmp_path, text)
    assert (run.gpus, run.precision, run.model.num_query_groups) == (16, "fp8", 2)
    assert str(run.config) == "pp2 mbs2 vpp2 bf16-grads chunks:1"
    assert run.config.pipeline_model_parallel_layout == "Et|(t|)*2tL"

    done = in_process("--from", "run.txt", "--backend", "predict", "--out", "s", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert yaml.safe_load((tmp_path / "s" / "bridge.yaml").read_text())["mixed_precision"]["fp8"] == "e4m3"


def test_a_hybrids_bars_are_its_split(tmp_path):
    run = read(tmp_path, bridge_config(HYBRID))
    assert (run.model.hybrid_layer_pattern, run.config.pipeline_model_parallel_layout) == ("M-*-", "Et*3|tL")


def test_a_models_own_layers_are_counted(tmp_path):
    gemma = preset("gemma2-9b").model
    shape = gemma.model_dump(exclude={"norm_placement", "gate_activation", "window_size", "name", "family"})
    shape |= {"_target_": BRIDGE + "Gemma2ModelProvider", "activation_func": {"_target_": "fast_gelu"}}
    assert read(tmp_path, bridge_config(shape)).model.parameters == gemma.parameters


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (bridge_config({"_target_": BRIDGE + "FalconH1ModelProvider"}), "a hybrid model"),
        (bridge_config(HYBRID | {"hybrid_stack_spec": {"_target_": "own.stack"}}), "own layer spec"),
        (bridge_config({"_target_": BRIDGE + "T5ModelProvider"}), "T5"),
        (bridge_config({"_target_": BRIDGE + "Qwen3VLModelProvider"}), "a multimodal model"),
        (bridge_config({"_target_": BRIDGE + "Step35ModelProvider"}), "this architecture"),
        (bridge_config({"experimental_attention_variant": "gdn2"}), "this architecture"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_not_modelled_is_refused_by_name(tmp_path, text, named):
    with pytest.raises(InputError, match=f"{named}.*-- COMMAND"):
        read(tmp_path, text)
