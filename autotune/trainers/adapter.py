"""What every trainer's adapter does. Knobs have Megatron's names, and an adapter keeps its own exceptions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from autotune.job.job import Job
from autotune.knobs.arrays import default_bucket_size
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.experts import ExpertKnobs
from autotune.knobs.knob import Knob
from autotune.records.best import Best
from autotune.trainers.draft import Draft
from autotune.trainers.spelling import OMIT, Derived, Keys

TORCH_DTYPES = {
    "fp32": "torch.float32",
    "bf16": "torch.bfloat16",
    "fp16": "torch.float16",
    "fp8": "torch.uint8",
}
# What came after NeMo's last Megatron-Core, or what it has no place for.
NOT_IN_NEMO = (
    *("use_megatron_fsdp", "data_parallel_sharding_strategy", "fp8_param_gather", "fp4_param_gather"),
    *("main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype", "cuda_graph_impl", "cuda_graph_modules"),
    *(
        "fine_grained_activation_offloading",
        "offload_modules",
        "moe_flex_dispatcher_backend",
        "moe_paged_stash",
    ),
    *(
        "moe_expert_rank_capacity_factor",
        "use_transformer_engine_op_fuser",
        "moe_router_padding_for_quantization",
    ),
    *("overlap_moe_expert_parallel_comm", "delay_wgrad_compute"),
)


class Adapter(ABC):
    name: str  # as `--target` and `--to` take it
    title: str
    filename: str
    default_env: Mapping[str, str] = {}  # what it sets on GPUs, unless the shell already has
    doubles_moments_on_load = True  # whether Adam's moments exist twice while it loads a checkpoint
    can_reuse_processes = True  # whether another trial can follow its script in the same processes

    def refusal(self, job: Job) -> str | None:
        """Why it cannot run this job at all."""
        return None

    @abstractmethod
    def spellings(self, knob: Knob) -> list[str]:
        """The flags or keys that set the knob. With none, the trainer runs only its default."""

    @abstractmethod
    def render(self, best: Best) -> Draft: ...

    @abstractmethod
    def read(self, text: str, job: Job) -> Config:
        """The config in a file that `render` wrote."""

    def supports(self, knob: Knob) -> bool:
        return bool(self.spellings(knob))


class KeyedAdapter(Adapter):
    """A trainer that is set through the fields of its config objects."""

    places: Mapping[str, str]  # where it keeps each of Megatron-Core's config objects
    exceptions: Mapping[str, Keys]

    def keys(self, knob: Knob) -> Keys:
        usual = [f"{self.places[holder]}.*" for holder in knob.holders if holder in self.places]
        return self.exceptions.get(knob.name, usual)

    def spellings(self, knob: Knob) -> list[str]:
        return [_path(key, knob) for key in self.keys(knob)]

    def settings(self, best: Best) -> dict[str, Any]:
        """Searched knobs even at their defaults, since recipes have their own. Held ones only where set."""
        config, settings = best.config, {}
        for name, value in config.to_dict().items():
            knob = KNOBS[name]
            # A recipe's own held value would fail without the knob that enables it.
            is_idle = any(name not in config.changes() for name in knob.enabled_by)
            if (name in config.held or not knob.held or is_idle) and concerns(knob, best.job):
                for key in self.keys(knob):
                    settings[_path(key, knob)] = (
                        key.value(config, best.job) if isinstance(key, Derived) else value
                    )
        return {path: value for path, value in settings.items() if value is not OMIT}

    @abstractmethod
    def parse(self, text: str) -> dict[str, Any]:
        """The file's values by their dotted paths."""

    def read(self, text: str, job: Job) -> Config:
        settings, values = self.parse(text), {}
        for name, knob in KNOBS.items():
            for key in self.keys(knob):
                if (path := _path(key, knob)) not in settings:
                    continue
                if not isinstance(key, Derived):
                    values[name] = settings[path]
                elif key.read:
                    values[name] = key.read(settings[path])
        config = Config.parse(values)
        # Every export spells this knob out, and "on" is what its default means wherever it can be on.
        return (
            config.but(gradient_accumulation_fusion=None) if config.gradient_accumulation_fusion else config
        )


def concerns(knob: Knob, job: Job) -> bool:
    if knob.name in ("fp8_param_gather", "fp4_param_gather"):
        return job.quantization is not None
    return job.model.moe is not None or knob.name not in ExpertKnobs.__dataclass_fields__


def _path(key: str | Derived, knob: Knob) -> str:
    return (key.path if isinstance(key, Derived) else key).replace("*", knob.name)


def state_dtype_keys(place: str) -> dict[str, Keys]:
    """The optimizer's types, which are PyTorch's in its config."""
    names = {torch_name: name for name, torch_name in TORCH_DTYPES.items()}

    def key(knob: str) -> Derived:
        return Derived(
            f"{place}.*._target_", lambda config, job: TORCH_DTYPES[getattr(config, knob)], read=names.get
        )

    return {
        knob: [key(knob), Derived(f"{place}.*._call_", lambda config, job: False)]
        for knob in ("main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
    }


def offload_keys(place: str) -> Keys:
    """The switch follows the count: on with no layers, it still forbids pipelines and recompute."""
    return [
        Derived(f"{place}.cpu_offloading", lambda c, job: c.cpu_offloading_num_layers > 0),
        f"{place}.*",
        Derived(f"{place}.cpu_offloading_activations", lambda c, job: True),
        Derived(f"{place}.cpu_offloading_weights", lambda c, job: False),
    ]


def comm_overlap_keys(model: str, ddp: str, optimizer: str) -> dict[str, Keys]:
    """Bridge and NeMo 2 share an overlap object, which overwrites these knobs in Megatron's configs."""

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
