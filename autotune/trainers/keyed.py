"""The base of the adapters for trainers that are set through the fields of their config objects."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.job.job import Job
from autotune.knobs.arrays import default_bucket_size
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob
from autotune.knobs.pipeline import LAYOUT
from autotune.knobs.split import hybrid_pattern
from autotune.records.best import Best
from autotune.trainers.adapter import Adapter
from autotune.trainers.values.flags import TORCH_DTYPES
from autotune.trainers.values.hybrid import OLD_PATTERN, PATTERN, read_split
from autotune.trainers.values.knobs import concerns


@dataclass(frozen=True)
class Derived:
    """A key of the trainer's own, whose value is computed from the config."""

    path: str
    value: Callable[[Config, Job], Any]
    read: Callable[[Any], Any] | None = None  # gives the knob's value back, if no other key holds that


# Dotted paths, in which `*` stands for the setting's name. Every copy that can override another is listed.
Keys = Sequence[str | Derived]


class KeyedAdapter(Adapter):
    writes_every_knob = True
    places: Mapping[str, str]  # the path to each of Megatron-Core's config objects
    exceptions: Mapping[str, Keys]  # for knobs and their side effects. It lacks a setting that has no keys

    def keys(self, knob: Knob, name: str) -> dict[str, Derived | None]:
        """Returns the paths for the knob itself, or for the side effect of it that has this name."""
        usual = [f"{self.places[holder]}.*" for holder in knob.holders if holder in self.places]
        keys: dict[str, Derived | None] = {}
        for key in self.exceptions.get(name, usual):
            path, derived = (key.path, key) if isinstance(key, Derived) else (key, None)
            keys[path.replace("*", name)] = derived
        return keys

    def spellings(self, knob: Knob) -> list[str]:
        return list(self.keys(knob, knob.name))

    def encode(self, key: str, value: Any) -> Any:
        """Returns a setting's value as the trainer's file spells it."""
        return value

    def settings(self, best: Best) -> dict[str, Any]:
        """Includes searched knobs even at their defaults, since a recipe has defaults of its own."""
        job, config, settings = best.job, best.config, {}
        changed = config.changes()
        for name, own in config.to_dict().items():
            knob = KNOBS[name]
            # A held knob is left to the recipe, unless its value there would fail without the enabling knob.
            is_left = knob.held and name not in changed and all(each in changed for each in knob.enabled_by)
            if is_left or not (concerns(knob, job) and self.supports(knob)):
                continue
            for key, value in {name: own, **knob.implies(config, job.precision_name)}.items():
                for path, derived in self.keys(knob, key).items():
                    settings[path] = derived.value(config, job) if derived else self.encode(key, value)
        if job.model.hybrid and (holder := self.places.get("transformer")):  # Its pattern holds the split.
            settings |= dict.fromkeys(self.spellings(KNOBS[LAYOUT]))
            settings |= {
                f"{holder}.{PATTERN}": hybrid_pattern(job.model, config),
                f"{holder}.{OLD_PATTERN}": None,
            }
        return settings

    @abstractmethod
    def parse(self, text: str) -> dict[str, Any]:
        """Returns the file's values by their dotted paths."""

    def read(self, text: str, job: Job) -> Config:
        settings, values = self.parse(text), {}
        for name, knob in KNOBS.items():
            for path, derived in self.keys(knob, name).items():
                if path in settings and derived is None:
                    values[name] = settings[path]
                elif path in settings and derived and derived.read:
                    values[name] = derived.read(settings[path])
        if pattern := settings.get(f"{self.places.get('transformer')}.{PATTERN}"):
            values |= read_split({PATTERN: pattern, **vars(Config.parse(values))}, job.model)
        config = Config.parse(values)
        # Every export spells this knob out, and "on" is what its default means wherever it can be on.
        return (
            config.but(gradient_accumulation_fusion=None) if config.gradient_accumulation_fusion else config
        )


def torch_dtype(name: str) -> dict[str, Any]:
    return {"_target_": TORCH_DTYPES[name], "_call_": False}


def comm_overlap_keys(model: str, ddp: str, optimizer: str) -> dict[str, Keys]:
    """Returns the keys for a trainer with a `comm_overlap` object, which overwrites Megatron's configs."""

    def numeric_bucket(config: Config, job: Job) -> int:
        """The object would turn a null into 2^27 elements."""
        replicas = config.data_parallel_size(job) * config.context_parallel_size
        return config.bucket_size or int(default_bucket_size(replicas))

    own = "comm_overlap.*"
    return {
        "tp_comm_overlap": [f"{model}.*", own],
        "overlap_grad_reduce": [f"{ddp}.*", own],
        "overlap_param_gather": [f"{ddp}.*", f"{optimizer}.*", own],
        "bucket_size": [f"{ddp}.*", Derived(own, numeric_bucket)],
        "overlap_p2p_comm_warmup_flush": [
            f"{model}.*",
            # Megatron's config checks these two before the overlap object has set them.
            Derived(f"{model}.overlap_p2p_comm", lambda c, job: True),
            Derived(f"{model}.batch_p2p_comm", lambda c, job: False),
        ],
        "overlap_p2p_comm": [
            own,
            Derived("comm_overlap.batch_p2p_comm", lambda c, job: not c.overlap_p2p_comm),
        ],
        "defer_embedding_wgrad_compute": [f"{model}.*", own],
        "wgrad_deferral_limit": [f"{model}.*", own],
        "overlap_moe_expert_parallel_comm": [f"{model}.*", own],
        "delay_wgrad_compute": [f"{model}.*", own],
    }
