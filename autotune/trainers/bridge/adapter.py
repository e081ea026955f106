"""Megatron-Bridge: a YAML file of overrides for a recipe."""

from pathlib import Path
from typing import Any

from autotune.files import dump_yaml, parse_mapping
from autotune.job.job import Job
from autotune.job.software import MUON_NEEDS
from autotune.knobs.config import KNOBS
from autotune.knobs.kernels import has_sparse_attention
from autotune.knobs.knob import spell_value
from autotune.records.best import Best
from autotune.records.protocol import TrialRequest
from autotune.records.result import Result
from autotune.trainers.bridge.fine_tuning import (
    fine_tuning_warnings,
    lora_fields,
    lora_lines,
    with_fine_tuning,
)
from autotune.trainers.bridge.read import HEADING, find_run_config, read_config
from autotune.trainers.bridge.recipe import began_from_recipe, for_recipe, merge_lines, own_fine_tuning
from autotune.trainers.captured import Captured
from autotune.trainers.draft import Draft, environment, flattened, nested
from autotune.trainers.keyed import Derived, KeyedAdapter, comm_overlap_keys, torch_dtype
from autotune.trainers.script_trial import script_settings
from autotune.trainers.values.flags import DTYPE_NAMES, parse
from autotune.trainers.values.job import optimizer_values
from autotune.trainers.values.knobs import read_knobs, replaces_optimizer, same_overlap_shapes
from autotune.trainers.values.source import Source

_BACKENDS = "megatron.core.transformer.enums.AttnBackend."
_RESAVE = (
    "checkpoint.dist_ckpt_optim_fully_reshardable=true, train.exit_interval=1 and checkpoint.save=NEW_FOLDER"
)
_OFF_IN_TRIALS = ("ft", "straggler", "nvrx_straggler", "tensor_inspect", "inprocess_restart")


class Bridge(KeyedAdapter):
    name, title, filename = "bridge", "Megatron-Bridge", "bridge.yaml"
    default_env = {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "NCCL_NVLS_ENABLE": "0",
        "TORCH_NCCL_AVOID_RECORD_STREAMS": "1",
    }
    doubles_moments_on_load = False
    can_reuse_processes = False  # it shuts its process group down when its training loop ends
    listing_heading = HEADING
    resave_options = dict.fromkeys(("torch_dist", "torch", "torch weights"), _RESAVE)
    places = {"transformer": "model", "ddp": "ddp", "optimizer": "optimizer"}
    exceptions = {
        **comm_overlap_keys("model", "ddp", "optimizer"),
        "micro_batch_size": ["train.*"],
        "grad_reduce_in_fp32": ["ddp.*", "mixed_precision.*"],
        "use_tp_pp_dp_mapping": ["dist.*"],
        "use_megatron_fsdp": ["ddp.*", "dist.*"],
        "fp8_param_gather": ["ddp.*", "mixed_precision.*"],
        "fp4_param_gather": ["ddp.*", "mixed_precision.*"],
        # The older name would conflict with the newer.
        "cuda_graph_modules": ["model.*", Derived("model.cuda_graph_scope", lambda config, job: None)],
        "create_attention_mask_in_dataloader": ["dataset.create_attention_mask"],
        # The knobs' side effects
        "ckpt_format": ["checkpoint.*"],
        "init_model_with_meta_device": ["model.*"],
        "fp8_param": ["mixed_precision.*"],
        "fp4_param": ["mixed_precision.*"],
        "reuse_grad_buf_for_mxfp8_param_ag": ["mixed_precision.*"],
        "use_te_rng_tracker": ["model.*", "rng.te_rng_tracker"],
        "check_for_nan_in_loss_and_grad": [
            "ddp.check_for_nan_in_grad",
            "rerun_state_machine.check_for_nan_in_loss",
        ],
    }

    def refusal(self, job: Job) -> str | None:
        if has_sparse_attention(job.model) and not (job.model.hybrid or began_from_recipe(job)):
            return "it builds sparse attention as a hybrid, which counts attention and the MLP as two layers."
        return None

    def encode(self, key: str, value: Any) -> Any:
        if key == "attention_backend":
            return {"_target_": _BACKENDS + value, "_call_": False}
        if key in ("offload_modules", "cuda_graph_modules"):
            return value or []
        return torch_dtype(value) if key.endswith("_dtype") else value

    def parse(self, text: str) -> dict[str, Any]:
        settings = flattened(parse_mapping(text, self.filename))
        targets = {path: str(value) for path, value in settings.items() if path.endswith("._target_")}
        for path, target in targets.items():
            settings[path.removesuffix("._target_")] = DTYPE_NAMES.get(target, target.removeprefix(_BACKENDS))
        return settings

    def read_listing(self, text: str) -> Source | None:
        document = find_run_config(text)
        return read_config(document) if document else None

    def read_captured(self, captured: Captured, vocab_size: int | None) -> Source:
        model = dict(captured.values["model"])
        if captured.values["tokenizer"].get("use_tokenizer_vocab_size") or not model.get("vocab_size"):
            model |= {"vocab_size": captured.vocab_size or model.get("vocab_size"), "should_pad_vocab": True}
        model["vocab_size"] = vocab_size or model["vocab_size"]
        return read_config(captured.values | {"model": model})

    def trial_settings(self, request: TrialRequest, data_cache: Path | None) -> dict[str, Any]:
        """A trial applies the export itself, so that what is measured is what will be launched."""
        best = Best(
            job=request.job,
            config=request.config,
            result=Result(evidence="predicted", backend="predict"),
            stack=request.software,
            user_arguments=request.user_arguments,
        )
        own = {"module": "bridge", "overrides": self.render(best).body, "sections_off": _OFF_IN_TRIALS}
        fine_tuning = own_fine_tuning(request.job)
        knows_rows = not (fine_tuning and fine_tuning.packing == "other")
        return (
            own
            | {"peft": lora_fields(request.job), "knows_rows": knows_rows}
            | script_settings(request, data_cache)
        )

    def render(self, best: Best) -> Draft:
        job, config, given = best.job, best.config, parse(best.user_arguments)
        keys: dict[str, Any] = {
            "train.global_batch_size": job.global_batch_size,
            "dataset.seq_length": job.seq_length,
            "model.seq_length": job.seq_length,
        }
        keys |= self.settings(best)
        # The recipe may have values of its own for these two, which would override the knobs.
        if config.use_megatron_fsdp:
            keys["ddp.data_parallel_sharding_strategy"] = config.data_parallel_sharding_strategy
        if config.grad_reduce_in_fp32 or not config.use_precision_aware_optimizer:
            keys["optimizer.main_grads_dtype"] = torch_dtype("fp32")
        if best.user_arguments and not same_overlap_shapes(given, job, config):
            keys["comm_overlap.tp_comm_overlap_cfg"] = None  # the recipe's was made for other shapes
        old = read_knobs(given, job.model) if best.user_arguments else None
        keys = with_fine_tuning(for_recipe(keys, best, given), job, config, old)
        keys["model.gradient_accumulation_fusion"] = best.kernels.accumulation_fusion
        # OmegaConf would evaluate a `${…}`.
        keys |= {f"env_vars.{name}": value.replace("${", r"\${") for name, value in environment(best).items()}

        warnings = list(fine_tuning_warnings(job, config, old))
        if job.optimizer == "muon":
            if replaces_optimizer(given, job, config):  # otherwise the user's own Muon settings stay
                keys |= {f"optimizer.{key}": value for key, value in optimizer_values("muon").items()}
                keys["optimizer.use_layer_wise_param_layout"] = True  # as in trials. Bridge's default is off
            warnings.append(
                f"{MUON_NEEDS} On an older core, Bridge skips muon_ns_batch_size with only a line in its log."
            )
        else:
            del keys["optimizer.muon_ns_batch_size"]
        if job.model.family == "esm2":
            warnings.append(
                "Bridge has no ESM-2 recipe. Build one on its BERT provider, with rotary positions."
            )
        kind = "PEFT " if job.lora else "SFT " if job.fine_tunes else ""
        usage = [
            f"Merge it into the {kind}recipe for this model, and launch on {job.gpus} GPUs:",
            *merge_lines(job),
            *lora_lines(job),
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
        old = read_knobs(parse(best.user_arguments), best.job.model)
        lines = []
        for name, value in best.config.changes(old).items():
            if name not in best.ignored_knobs and (keys := self.spellings(KNOBS[name])):
                lines += [
                    f"- {keys[0]}: {spell_value(getattr(old, name))}",
                    f"+ {keys[0]}: {spell_value(value)}",
                ]
        merge = (
            "Bridge keeps some settings in several places, so do not edit them by hand. Merge "
            f"{self.filename}, as its header shows."
        )
        return "\n".join([*lines, merge]) if lines else "No setting changes."
