"""Megatron-Bridge: a YAML file of overrides for a recipe."""

from collections.abc import Callable
from typing import Any

from autotune.files import dump_yaml, parse_mapping
from autotune.job.software import MUON_NEEDS
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import spell_value
from autotune.records.best import Best
from autotune.trainers.adapter import (
    TORCH_DTYPES,
    KeyedAdapter,
    comm_overlap_keys,
    offload_keys,
    state_dtype_keys,
)
from autotune.trainers.arguments import Arguments
from autotune.trainers.bridge.recipe import for_recipe, merge_lines
from autotune.trainers.draft import Draft, environment, flattened, nested
from autotune.trainers.megatron_lm.knob_flags import optimizer_of, read_knobs
from autotune.trainers.megatron_lm.rewrite import same_overlap_shapes, switches_to_batched_muon
from autotune.trainers.spelling import OMIT, Derived

_BACKENDS = "megatron.core.transformer.enums.AttnBackend."
_MUON = {
    "optimizer.optimizer": "muon",
    "optimizer.muon_tp_mode": "layer_sharded",
    "optimizer.muon_split_qkv": False,
    "optimizer.use_layer_wise_param_layout": True,  # Megatron-LM's default and the trials', but not Bridge's
}


def _beside(path: str, value: Any, where: Callable[[Config], Any]) -> Derived:
    """A key that a knob needs while it is on. Otherwise the recipe's own value stays."""
    return Derived(path, lambda config, job: value if where(config) else OMIT)


def _as_list(name: str) -> Derived:
    return Derived(
        "model.*", lambda config, job: list(getattr(config, name) or ()), read=lambda modules: modules
    )


class Bridge(KeyedAdapter):
    name, title, filename = "bridge", "Megatron-Bridge", "bridge.yaml"
    default_env = {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "NCCL_NVLS_ENABLE": "0",
        "TORCH_NCCL_AVOID_RECORD_STREAMS": "1",
    }
    doubles_moments_on_load = False
    can_reuse_processes = False  # it shuts its process group down when its training loop ends
    places = {"transformer": "model", "ddp": "ddp", "optimizer": "optimizer"}
    exceptions = {
        **comm_overlap_keys("model", "ddp", "optimizer"),
        "micro_batch_size": ["train.*"],
        "cpu_offloading_num_layers": offload_keys("model"),
        "grad_reduce_in_fp32": ["ddp.*", "mixed_precision.*"],
        "use_tp_pp_dp_mapping": ["dist.*"],
        "use_megatron_fsdp": [
            "ddp.*",
            "dist.*",
            _beside("checkpoint.ckpt_format", "fsdp_dtensor", lambda c: c.use_megatron_fsdp),
            _beside("model.init_model_with_meta_device", True, lambda c: c.use_megatron_fsdp),
            Derived(
                "ddp.data_parallel_sharding_strategy",
                lambda c, job: c.data_parallel_sharding_strategy if c.use_megatron_fsdp else OMIT,
            ),
            *(
                _beside(
                    f"ddp.megatron_fsdp_main_grads_dtype.{key}",
                    value,
                    lambda c: c.use_megatron_fsdp and c.grad_reduce_in_fp32,
                )
                for key, value in (("_target_", TORCH_DTYPES["fp32"]), ("_call_", False))
            ),
        ],
        "fp8_param_gather": [
            "ddp.*",
            "mixed_precision.*",
            Derived("mixed_precision.fp8_param", lambda c, job: c.fp8_param_gather),
            Derived(
                "mixed_precision.reuse_grad_buf_for_mxfp8_param_ag",
                lambda c, job: c.fp8_param_gather and job.recipe == "mxfp8" and not c.use_megatron_fsdp,
            ),
        ],
        "fp4_param_gather": [
            "ddp.*",
            "mixed_precision.*",
            Derived("mixed_precision.fp4_param", lambda c, job: c.fp4_param_gather),
        ],
        **state_dtype_keys("optimizer"),
        "use_precision_aware_optimizer": [
            "optimizer.*",
            *(
                _beside(
                    f"optimizer.main_grads_dtype.{key}",
                    value,
                    lambda c: c.grad_reduce_in_fp32 or not c.use_precision_aware_optimizer,
                )
                for key, value in (("_target_", TORCH_DTYPES["fp32"]), ("_call_", False))
            ),
        ],
        "offload_modules": [_as_list("offload_modules")],
        "cuda_graph_impl": [
            "model.*",
            _beside("model.use_te_rng_tracker", True, lambda c: c.cuda_graph_impl != "none"),
            _beside("rng.te_rng_tracker", True, lambda c: c.cuda_graph_impl != "none"),
            _beside("ddp.check_for_nan_in_grad", False, lambda c: c.cuda_graph_impl == "full_iteration"),
            _beside(
                "rerun_state_machine.check_for_nan_in_loss",
                False,
                lambda c: c.cuda_graph_impl == "full_iteration",
            ),
        ],
        # The older name would conflict with the newer.
        "cuda_graph_modules": [
            _as_list("cuda_graph_modules"),
            Derived("model.cuda_graph_scope", lambda c, job: None),
        ],
        "create_attention_mask_in_dataloader": ["dataset.create_attention_mask"],
        "attention_backend": [
            Derived(
                "model.*._target_",
                lambda config, job: _BACKENDS + config.attention_backend,
                read=lambda target: str(target).removeprefix(_BACKENDS),
            ),
            Derived("model.*._call_", lambda config, job: False),
        ],
    }

    def parse(self, text: str) -> dict[str, Any]:
        return flattened(parse_mapping(text, self.filename))

    def render(self, best: Best) -> Draft:
        job, given = best.job, Arguments(best.user_arguments)
        keys: dict[str, Any] = {
            "train.global_batch_size": job.global_batch_size,
            "dataset.seq_length": job.seq_length,
            "model.seq_length": job.seq_length,
        }
        keys |= self.settings(best)
        if best.user_arguments and not same_overlap_shapes(given, job, best.config):
            keys["comm_overlap.tp_comm_overlap_cfg"] = None  # the recipe's was made for other products
        keys = for_recipe(keys, best)
        keys["model.gradient_accumulation_fusion"] = best.kernels.accumulation_fusion
        # OmegaConf would evaluate a `${…}`.
        keys |= {f"env_vars.{name}": value.replace("${", r"\${") for name, value in environment(best).items()}

        warnings = []
        if job.optimizer == "muon":
            if optimizer_of(given) != "muon" or switches_to_batched_muon(given, best.config):
                keys |= _MUON  # Otherwise the user's own Muon settings stay.
            warnings.append(
                f"{MUON_NEEDS} On an older core, Bridge skips muon_ns_batch_size with only a line in its log."
            )
        else:
            del keys["optimizer.muon_ns_batch_size"]
        if job.model.family == "esm2":
            warnings.append(
                "Bridge has no ESM-2 recipe. Build one on its BERT provider, with rotary positions."
            )
        usage = [
            f"Merge it into the recipe for this model, and launch on {job.gpus} GPUs:",
            *merge_lines(job),
        ]
        if best.config.tp_comm_overlap and not best.user_arguments:
            usage.append(
                "The recipe's tp_comm_overlap_cfg stays. It was tuned at the recipe's own tensor "
                "size and micro batch."
            )
        if environment(best):
            usage.append("`env_vars` never replaces a variable that your job script has already set.")
        return Draft(
            dump_yaml(nested(keys)), usage, warnings, self._diff(best) if best.user_arguments else ""
        )

    def _diff(self, best: Best) -> str:
        old = read_knobs(Arguments(best.user_arguments), best.job.model)
        lines = []
        for name, value in best.config.changes(old).items():
            if name not in best.ignored_knobs and (keys := self.spellings(KNOBS[name])):
                lines += [
                    f"- {keys[0]}: {spell_value(getattr(old, name))}",
                    f"+ {keys[0]}: {spell_value(value)}",
                ]
        merge = (
            f"Bridge keeps some settings in several places, so merge {self.filename}, as its header shows."
        )
        return "\n".join([*lines, merge]) if lines else "No setting changes."
