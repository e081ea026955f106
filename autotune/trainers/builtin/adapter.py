"""The built-in trainer's adapter, and the checks of what it can run. Its file is a best.yaml."""

from pathlib import Path
from typing import Any

from autotune.errors import OWN_SCRIPT, InputError
from autotune.files import parse_mapping
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob
from autotune.records.best import BEST_FILE, Best, parse_best, to_yaml
from autotune.records.protocol import TrialRequest
from autotune.space.rules import ExtraRules, release_held
from autotune.trainers.adapter import Adapter, other_blocks
from autotune.trainers.builtin.settings import builtin_settings
from autotune.trainers.draft import Draft
from autotune.trials.builtin import BLOCKS

# The knobs that it cannot run, each with the reason that the user is given.
UNSUPPORTED_KNOBS = {
    name: "The built-in trainer cannot run it; your own script can, with `-- COMMAND`."
    for name, knob in KNOBS.items()
    if knob.in_training_loop
}


def check_trainable(job: Job, software: Software) -> None:
    """Refuses a model that the built-in trainer would not build as it is."""
    model, values = job.model, job.model.to_megatron()
    lacking = model.own_layer_spec or other_blocks(model, BLOCKS)
    if not software.transformer_engine:
        if job.recipe:
            lacking = f"{job.precision_name} matrix multiplies without Transformer Engine"
        elif model.hybrid:
            lacking = "hybrids without Transformer Engine"
        elif values.get("window_size") or values.get("softmax_type", "vanilla") != "vanilla":
            lacking = "sliding windows or attention sinks without Transformer Engine"
    if job.lora and not job.lora.share_expert_adapters:
        lacking = "adapter for each expert"
    if lacking:
        raise InputError(
            f"The built-in trainer cannot run {model.name}: it has no {lacking}. "
            f"`--backend predict` needs no trainer. {OWN_SCRIPT}"
        )


def check_whole_model(job: Job) -> None:
    """Refuses to train a model with a missing setting. Trials only measure, so they can do without it."""
    if missing := job.model.own_layer_spec or job.model.unexpressed:
        raise InputError(
            f"Megatron-Core's own layers and configs cannot express {job.model.name}'s {missing}, "
            "so they would train another model. Export for a trainer whose recipe has it, with `--to bridge`."
        )


def trainable_config(job: Job, software: Software, config: Config) -> tuple[Config, dict[str, str]]:
    """Returns the config without the knobs that cannot run here, and the reason for each of those."""
    lacking = {name: why for name, why in UNSUPPORTED_KNOBS.items() if name in config.changes()}
    config = config.but(**{name: KNOBS[name].default for name in lacking})
    config, released = release_held(job, software, config, fixed=config.held, resettable="second round")
    return config, lacking | released


def trial_rules() -> ExtraRules:
    """Returns rules that keep a measured search to what the built-in trainer runs."""
    return {
        name: [KNOBS[name].only_default(f"The built-in trainer cannot run {name}.")]
        for name in UNSUPPORTED_KNOBS
    }


class Builtin(Adapter):
    name, title, filename = "best", "Built-in trainer", BEST_FILE

    def spellings(self, knob: Knob) -> list[str]:
        return [f"config.{knob.name}"]

    def render(self, best: Best) -> Draft:
        return Draft(to_yaml(best), ["Run it with `autotune train`."])

    def read(self, text: str, job: Job) -> Config:
        return parse_best(parse_mapping(text, self.filename), self.filename).config

    def trial_settings(self, request: TrialRequest, data_cache: Path | None) -> dict[str, Any]:
        return builtin_settings(request.job, request.config, request.software)
