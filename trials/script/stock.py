"""A stock training script, through which a start check gives an export's flags to Megatron-LM.

Megatron's wheel has the parser, the model builders and the loop, but no `pretrain_gpt.py`. This needs 0.20.
"""

import argparse
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.enums import AttnMaskType
from megatron.training import argument_utils, arguments, get_args, global_vars, pretrain


@functools.cache
def build_parser_once() -> None:
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda empty: parser


def main(masked_lm: bool, token_types: int) -> None:
    args = arguments.parse_and_validate_args()
    kind = "hybrid" if args.hybrid_layer_pattern else "gpt"
    model = [] if masked_lm else [getattr(argument_utils, f"{kind}_config_from_args")(args)]
    config = argument_utils.pretrain_cfg_container_from_args(args, *model)
    global_vars.set_run_config(config)
    # From 0.21 on, `pretrain` does these itself.
    if len(inspect.signature(argument_utils.resolve_tokenizer_vocab_size).parameters) > 1:
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    provider = {"model_provider": functools.partial(_bert, token_types)} if masked_lm else {}
    forward_step = _masked_step if masked_lm else _causal_step
    pretrain(config, _data_sets, ModelType.encoder_or_decoder, forward_step, **provider)


def _data_sets(sizes: list[int], vp_stage: int | None = None) -> list[range]:
    """The loop needs data sets, though the steps below read nothing."""
    return [range(max(size, 1)) for size in sizes]


_data_sets.is_distributed = True  # type: ignore[attr-defined]


def _bert(token_types: int, config: Any = None, **placement: Any) -> BertModel:
    args = get_args()
    if args.transformer_impl == "local":
        spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=args.normalization)
    else:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.padding
    return BertModel(
        config=config or arguments.core_transformer_config_from_args(args),
        transformer_layer_spec=spec,
        # From 0.21 on, only the run's config has the padded size.
        vocab_size=args.padded_vocab_size or global_vars.get_run_config().tokenizer.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        position_embedding_type=args.position_embedding_type,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        num_tokentypes=token_types,
        add_binary_head=False,
        **placement,
    )


def _tokens() -> torch.Tensor:
    args = get_args()
    shape = args.micro_batch_size, args.seq_length // args.context_parallel_size
    return torch.zeros(shape, dtype=torch.long, device="cuda")


def _loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    total = token_losses.float().sum()
    return total, total.new_ones((), dtype=torch.int), {"lm loss": total.detach().repeat(2)}


def _causal_step(
    batches: Any, model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Callable[..., Any]]:
    tokens, run = _tokens(), model.build_schedule_plan if return_schedule_plan else model
    return run(tokens, tokens, None, labels=tokens, loss_mask=tokens.float()), _loss


def _masked_step(batches: Any, model: Any) -> tuple[Any, Callable[..., Any]]:
    tokens = _tokens()
    typed = any(getattr(module, "tokentype_embeddings", None) for module in model.modules())
    output = model(tokens, tokens, tokentype_ids=tokens if typed else None, lm_labels=tokens)
    return output[0] if isinstance(output, tuple) else output, _loss
