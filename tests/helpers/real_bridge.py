"""Merges exports into recipes of an installed Megatron-Bridge. Like `real_parser`, it needs a process."""

import functools
import runpy
import tempfile
from pathlib import Path
from unittest.mock import patch

import real_parser

GPUS = 4


@functools.cache
def _bridge():
    real_parser._megatron()
    from megatron.bridge.training import config

    config.get_world_size_safe = lambda: GPUS
    return config


def presets():
    _bridge()
    from megatron.bridge.training.mixed_precision import MIXED_PRECISION_RECIPES

    return [name for name in MIXED_PRECISION_RECIPES if "-" not in name and "bf16" in name]


def _script_config():
    script = Path(__file__).parents[1] / "scripts" / "pretrain_bridge.py"
    with patch("megatron.bridge.training.pretrain.pretrain"), patch("sys.argv", [str(script)]):
        config = runpy.run_path(str(script))["config"]
    config.model.vocab_size = 256
    return config


def _follow_header(config, file):
    lines = [line[4:] for line in file.read_text().splitlines() if line.startswith("#   ")]
    exec("\n".join(lines).replace("bridge.yaml", str(file)), {"config": config})


def completed(changes, export="", usage=True):
    """The run_config.yaml of the tests' Bridge script, after `changes`, the export and Bridge's updates."""
    bridge = _bridge()
    from megatron.bridge.training import comm_overlap, mixed_precision
    from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

    config = _script_config()
    exec(changes, vars(comm_overlap) | vars(mixed_precision) | {"config": config})
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "bridge.yaml")
        file.write_text(export)
        if export and usage:
            _follow_header(config, file)
        elif export:
            process_config_with_overrides(config, config_filepath=str(file))
        bridge.runtime_config_update(config)
        config.to_yaml(str(file))
        return file.read_text()


def fine_tuning(export, *, alpha=None, packs=True):
    """What the tests' script holds as a fine-tuning recipe, after the export and Bridge's own checks."""
    bridge = _bridge()
    from megatron.bridge.data.builders import GPTSFTDatasetConfig
    from megatron.bridge.data.packing import PackedSequenceSpecs
    from megatron.bridge.peft.lora import LoRA

    config = _script_config()
    config.peft, config.checkpoint.pretrained_checkpoint = alpha and LoRA(alpha=alpha), "."
    specs = PackedSequenceSpecs(packed_sequence_size=2048) if packs else None
    config.dataset = GPTSFTDatasetConfig(
        dataset_root=".", seq_length=2048, enable_offline_packing=packs, offline_packing_specs=specs
    )
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "bridge.yaml")).write_text(export)
        _follow_header(config, file)
    bridge.runtime_config_update(config)
    peft, specs = config.peft, config.dataset.offline_packing_specs
    return {
        "lora": peft and (type(peft).__name__, peft.dim, peft.alpha, list(peft.target_modules)),
        "row": specs and (specs.packed_sequence_size, specs.pad_seq_to_mult),
        "packs": config.dataset.enable_offline_packing,
    }
