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


def completed(changes, export="", usage=True):
    """The run_config.yaml of the tests' Bridge script, after `changes`, the export and Bridge's updates."""
    bridge = _bridge()
    from megatron.bridge.training import comm_overlap, mixed_precision
    from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

    script = Path(__file__).parents[1] / "scripts" / "pretrain_bridge.py"
    with patch("megatron.bridge.training.pretrain.pretrain"), patch("sys.argv", [str(script)]):
        config = runpy.run_path(str(script))["config"]
    config.model.vocab_size = 256
    exec(changes, vars(comm_overlap) | vars(mixed_precision) | {"config": config})
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "bridge.yaml")
        file.write_text(export)
        if export and usage:  # the header's own lines
            lines = [line[4:] for line in export.splitlines() if line.startswith("#   ")]
            exec("\n".join(lines).replace("bridge.yaml", str(file)), {"config": config})
        elif export:
            process_config_with_overrides(config, config_filepath=str(file))
        bridge.runtime_config_update(config)
        config.to_yaml(str(file))
        return file.read_text()


def fine_tuning(kind, changes, export):
    """What Bridge's common "sft" or "peft" recipe holds after `changes`, the export and Bridge's checks."""
    bridge = _bridge()
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.bridge.recipes import common

    config = getattr(common, f"_{kind}_common")()
    config.model = GPTModelProvider(num_layers=4, hidden_size=64, num_attention_heads=4, vocab_size=256)
    config.checkpoint.pretrained_checkpoint = "."
    exec(changes, {"config": config})
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "bridge.yaml")).write_text(export)
        lines = [line[4:] for line in export.splitlines() if line.startswith("#   ")]
        exec("\n".join(lines).replace("bridge.yaml", str(file)), {"config": config})
    bridge.runtime_config_update(config)
    peft, specs = config.peft, config.dataset.offline_packing_specs
    return {
        "lora": peft and (type(peft).__name__, peft.dim, peft.alpha, list(peft.target_modules)),
        "row": specs and (specs.packed_sequence_size, specs.pad_seq_to_mult),
        "packs": config.dataset.enable_offline_packing,
    }
