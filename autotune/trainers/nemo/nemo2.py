"""NeMo 2: a function that overrides a recipe. Command-line overrides cannot add the overlap callback."""

import json
import re
from typing import Any

from autotune.job.job import Job
from autotune.knobs.pipeline import EMBEDDING, FIRST, GROUP_SIZE, LAST, LAYOUT, LOSS
from autotune.records.best import Best
from autotune.trainers.adapter import other_blocks
from autotune.trainers.draft import Draft, environment
from autotune.trainers.keyed import Derived, KeyedAdapter, comm_overlap_keys
from autotune.trainers.nemo import NOT_IN_NEMO

_TEMPLATE = '''\
import nemo_run as run
from megatron.core.distributed import DistributedDataParallelConfig
{enum}from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

ENV = {env}


def apply(recipe):
    """Changes the recipe in place, and returns it."""
    if not isinstance(recipe.trainer.strategy.ddp, run.Config):
        recipe.trainer.strategy.ddp = run.Config(DistributedDataParallelConfig, check_for_nan_in_grad=True)
{recipe}

    # This callback overwrites the overlap settings above, so it replaces the recipe's own.
    comm_overlap = run.Config(MegatronCommOverlapCallback)
{callback}
    callbacks = recipe.trainer.callbacks or []
    others = [c for c in callbacks if getattr(c, "__fn_or_cls__", type(c)) is not MegatronCommOverlapCallback]
    recipe.trainer.callbacks = [*others, comm_overlap]
    return recipe
'''


_ON_STRATEGY = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
    *("expert_model_parallel_size", "expert_tensor_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("sequence_parallel", "use_tp_pp_dp_mapping", GROUP_SIZE, FIRST, LAST, EMBEDDING, LOSS, LAYOUT),
)
_ASSIGNMENT = re.compile(
    r"^    (?:recipe\.|(?=comm_overlap\.))([\w.]+) = (?:AttnBackend\[(.*)\]|(.*))$", re.MULTILINE
)


class Nemo2(KeyedAdapter):
    """Its paths start at the recipe, except for `comm_overlap`, which is the recipe's overlap callback."""

    name, title, filename = "nemo2", "NeMo 2", "nemo2_overrides.py"
    places = {"transformer": "model.config", "ddp": "trainer.strategy.ddp", "optimizer": "optim.config"}
    exceptions = {
        **comm_overlap_keys(*places.values()),
        **dict.fromkeys(_ON_STRATEGY, ("trainer.strategy.*",)),
        "micro_batch_size": ["data.*"],
        "grad_reduce_in_fp32": ["trainer.strategy.ddp.*", "trainer.plugins.*"],
        "num_distributed_optimizer_instances": ["trainer.strategy.*", "trainer.strategy.ddp.*"],
        "create_attention_mask_in_dataloader": ["data.create_attention_mask"],
        **dict.fromkeys(("muon_ns_batch_size", *NOT_IN_NEMO), ()),
        "moe_token_dispatcher_type": [
            "model.config.*",
            Derived("model.config.moe_enable_deepep", lambda c, job: c.moe_token_dispatcher_type == "flex"),
        ],
    }

    def refusal(self, job: Job) -> str | None:
        if job.optimizer == "muon":
            return "it predates Megatron-Core's batched Muon."
        if blocks := other_blocks(
            job.model, ("Attention", "ChunkedAttention", "LatentAttention", "Mlp", "Experts")
        ):
            return f"this export is for its GPT recipes, which have no {blocks}."
        if job.lora or job.packed:
            return "this export overrides a pretraining recipe, which has no LoRA or packed rows."
        return "this export overrides a bf16 recipe." if job.precision != "bf16" else None

    def parse(self, text: str) -> dict[str, Any]:
        """Returns the values as text, which knobs can parse, so that no Python has to be evaluated."""
        return {path: (member or value).strip('"') for path, member, value in _ASSIGNMENT.findall(text)}

    def render(self, best: Best) -> Draft:
        job = best.job
        keys = {
            "trainer.num_nodes": job.nodes,
            "trainer.devices": job.gpus_per_node,
            "data.global_batch_size": job.global_batch_size,
            "data.seq_length": job.seq_length,
            "model.config.seq_length": job.seq_length,
            "model.config.gradient_accumulation_fusion": best.kernels.accumulation_fusion,
            **self.settings(best),
        }
        lines = [f"{path} = {value!r}".replace("'", '"') for path, value in keys.items()]
        lines = [re.sub(r'(attention_backend = )("\w+")', r"\1AttnBackend[\2]", line) for line in lines]
        callback = [line for line in lines if line.startswith("comm_overlap.")]
        body = _TEMPLATE.format(
            enum="from megatron.core.transformer.enums import AttnBackend\n"
            if "attention_backend" in best.config.held
            else "",
            env=json.dumps(environment(best), ensure_ascii=False),
            recipe="\n".join(f"    recipe.{line}" for line in lines if line not in callback),
            callback="\n".join(f"    {line}" for line in callback),
        )
        usage = [
            "Apply it to the bf16 recipe for this model, and give ENV to the executor:",
            "  from nemo2_overrides import ENV, apply",
            "  executor.env_vars.update(ENV)",
            "  run.run(apply(recipe), executor=executor)",
        ]
        no_recipe = (
            "NeMo 2 has no ESM-2 recipe. These settings fit one that you build on its MegatronStrategy."
        )
        return Draft(body, usage, [no_recipe] if job.model.family == "esm2" else [])
