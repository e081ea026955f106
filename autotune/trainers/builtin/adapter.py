"""The trainer in `trials/`, which runs a study's trials and `autotune train`. Its file is a best.yaml."""

from autotune.errors import OWN_SCRIPT, InputError
from autotune.files import parse_mapping
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob, Rule
from autotune.records.best import BEST_FILE, Best, parse_best, to_yaml
from autotune.space.rules import ExtraRules, release_held
from autotune.trainers.adapter import Adapter
from autotune.trainers.draft import Draft

# What takes code in the training loop that the built-in trainer does not have.
NOT_IN_TRIALS: tuple[str, ...] = (
    "cuda_graph_impl",
    "cuda_graph_modules",
    "moe_paged_stash",
    "moe_expert_rank_capacity_factor",
)
WHY_NOT = "The built-in trainer cannot run it; your own script can, with `-- COMMAND`."
UNSUPPORTED_KNOBS = dict.fromkeys(NOT_IN_TRIALS, WHY_NOT)


def check_trainable(job: Job, software: Software) -> None:
    """Refuses a model that the built-in trainer would not build as it is."""
    model, lacking = job.model, job.model.own_layer_spec
    if not software.transformer_engine:
        if job.recipe:
            lacking = f"products in {job.precision_name} without Transformer Engine"
        elif model.window_size or model.softmax_type != "vanilla":
            lacking = "sliding windows or attention sinks without Transformer Engine"
    if lacking:
        raise InputError(
            f"The built-in trainer cannot run {model.name}: it has no {lacking}. "
            f"`--backend predict` needs no trainer. {OWN_SCRIPT}"
        )


def check_whole_model(job: Job) -> None:
    """Trials only measure, and may go without a setting that costs nothing. Training may not."""
    if missing := job.model.own_layer_spec or job.model.unexpressed:
        raise InputError(
            f"Megatron-Core's own layers and configs cannot express {job.model.name}'s {missing}, "
            "so they would train another model. Export for a trainer whose recipe has it, with `--to bridge`."
        )


def trainable_config(job: Job, software: Software, config: Config) -> tuple[Config, dict[str, str]]:
    """Without the second-round knobs that cannot run here, and for each the reason."""
    lacking = dict.fromkeys((name for name in NOT_IN_TRIALS if name in config.changes()), WHY_NOT)
    config = config.but(**{name: KNOBS[name].default for name in lacking})
    config, released = release_held(job, software, config, fixed=config.held, second_round=True)
    return config, lacking | released


def trial_rules() -> ExtraRules:
    """Rules that keep a measured search to what the built-in trainer runs."""

    def only_default(knob: Knob) -> Rule:
        return Rule(
            f"The built-in trainer cannot run {knob.name}.", lambda t: ~t.equals(knob.name, knob.default)
        )

    return {name: [only_default(KNOBS[name])] for name in NOT_IN_TRIALS}


class Builtin(Adapter):
    name, title, filename = "best", "Built-in trainer", BEST_FILE

    def spellings(self, knob: Knob) -> list[str]:
        return [f"config.{knob.name}"]

    def render(self, best: Best) -> Draft:
        return Draft(to_yaml(best), ["Run it with `autotune train`."])

    def read(self, text: str, job: Job) -> Config:
        return parse_best(parse_mapping(text, self.filename), self.filename).config
