"""NeMo 1: YAML to merge over a Megatron model's config."""

from typing import Any

from autotune.files import dump_yaml, parse_mapping
from autotune.job.job import Job
from autotune.knobs.pipeline import EMBEDDING, FIRST, LAST, LAYOUT, LOSS
from autotune.records.best import Best
from autotune.trainers.adapter import other_blocks
from autotune.trainers.draft import Draft, flattened, nested, shell_exports
from autotune.trainers.keyed import Derived, KeyedAdapter
from autotune.trainers.nemo import NOT_IN_NEMO
from autotune.trainers.values.knobs import EXPERT_KNOBS

_UNSUPPORTED = (
    *(FIRST, LAST, EMBEDDING, LOSS, LAYOUT, "transformer_impl", "attention_softmax_in_fp32"),
    *NOT_IN_NEMO,
    *EXPERT_KNOBS,
)


class Nemo1(KeyedAdapter):
    name, title, filename = "nemo1", "NeMo 1", "nemo1.yaml"
    places = {"transformer": "model"}
    exceptions = {
        **dict.fromkeys(_UNSUPPORTED, ()),
        "micro_batch_size": ["model.*"],
        "tp_comm_overlap": ["model.*", "model.ub_tp_comm_overlap"],
        "recompute_granularity": ["model.activations_checkpoint_granularity"],
        "recompute_method": ["model.activations_checkpoint_method"],
        "recompute_num_layers": ["model.activations_checkpoint_num_layers"],
        "grad_reduce_in_fp32": [
            Derived(
                "model.optim.grad_sync_dtype",
                lambda config, job: "fp32" if config.grad_reduce_in_fp32 else "bf16",
                read=lambda dtype: dtype == "fp32",
            )
        ],
        "overlap_grad_reduce": ["model.optim.overlap_grad_sync"],
        "overlap_param_gather": ["model.optim.overlap_param_sync"],
        "bucket_size": ["model.optim.ddp_bucket_size"],
        "average_in_collective": ["model.optim.*"],
        "bias_dropout_fusion": ["model.bias_dropout_add_fusion"],
    }

    def refusal(self, job: Job) -> str | None:
        if job.optimizer == "muon":
            return "it has no Muon."
        if job.lora or job.packed:
            return "this export is for pretraining, without LoRA or packed rows."
        if job.model.moe or job.model.mla or job.model.mtp_num_layers:
            return "this export is for dense models with plain attention."
        if blocks := other_blocks(job.model, ("Attention", "Mlp")):
            return f"it has no {blocks}."
        if job.model.family == "bert":
            return (
                "its BERT model cannot use Megatron's DDP and distributed optimizer, which are what is tuned."
            )
        return "this export is for bf16." if job.precision != "bf16" else None

    def parse(self, text: str) -> dict[str, Any]:
        settings = flattened(parse_mapping(text, self.filename))
        if not settings.get("model.virtual_pipeline_model_parallel_size"):
            settings.pop("model.overlap_p2p_comm", None)  # off only because there is no interleaving
        return settings

    def render(self, best: Best) -> Draft:
        job, overlaps_sends = best.job, best.config.overlaps_sends
        keys = {
            "trainer.num_nodes": job.nodes,
            "trainer.devices": job.gpus_per_node,
            "trainer.precision": "bf16",
            "model.global_batch_size": job.global_batch_size,
            "model.encoder_seq_length": job.seq_length,
            "model.data.seq_length": job.seq_length,
            "model.mcore_gpt": True,
            "model.megatron_amp_O2": True,  # bf16 weights with fp32 masters
            "model.gradient_accumulation_fusion": best.kernels.accumulation_fusion,
            "model.overlap_p2p_comm": overlaps_sends,
            "model.batch_p2p_comm": not overlaps_sends,
            "model.account_for_embedding_in_pipeline_split": False,
            "model.account_for_loss_in_pipeline_split": False,
            "model.optim.name": "mcore_distributed_optim",  # no other optimizer reads the keys beside it
            **self.settings(best),
        }
        usage = [
            "Merge it over the config for this model, first thing in the training script's main():",
            "  OmegaConf.set_struct(cfg, False)",
            '  cfg = OmegaConf.merge(cfg, OmegaConf.load("nemo1.yaml"))',
        ]
        if exports := shell_exports(best):
            usage += ["Before launching:", *(f"  {line}" for line in exports)]
        no_model = (
            "NeMo 1 has no ESM-2, and its BERT model fails under mcore_distributed_optim. Your model class "
            "must set up Megatron's DDP as MegatronGPTModel does."
        )
        return Draft(dump_yaml(nested(keys)), usage, [no_model] if job.model.masked_lm else [])
