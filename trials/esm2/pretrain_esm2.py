"""Pretrains ESM-2 on a FASTA file, with Megatron-LM's own loop, flags, checkpoints and logs.

    torchrun ... pretrain_esm2.py MODEL AND TUNED FLAGS --data-path proteins.fasta --train-iters N --lr RATE

It needs `megatron.training`: megatron-core 0.17 or later, or a Megatron-LM checkout on PYTHONPATH.
The model is Megatron's BERT with rotary positions. With --token-dropout it has Meta's token dropout too.
With --packed, each row of --seq-length tokens holds several proteins, which do not attend to each other.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import esm2_batch
import esm2_data
import numpy as np
import torch
import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.utils import make_viewless_tensor
from megatron.training import arguments, get_args, global_vars, pretrain, print_rank_0

# Megatron takes these only for flags that have no default of their own.
DEFAULTS = {"tokenizer_type": "NullTokenizer", "vocab_size": esm2_data.VOCAB_SIZE, "split": "99,1,0"}


def model_provider(
    pre_process: bool = True, post_process: bool = True, config: Any = None, **placement: Any
) -> BertModel:
    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    if not HAVE_TE:
        print_rank_0("> Transformer Engine does not import, so the layers are Megatron's slower local ones")
        config.masked_softmax_fusion = False
    # Megatron's BERT and GPT layers differ only in their mask, and only the GPT ones take options.
    if args.transformer_impl == "local" or not HAVE_TE:
        if args.packed:
            sys.exit("--packed needs Transformer Engine, since Megatron's local attention cannot pack.")
        spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=args.normalization)
    else:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.padding
    known = inspect.signature(BertModel).parameters
    return BertModel(
        config=config,
        transformer_layer_spec=spec,
        # From 0.21 on, only the run's config has the padded size.
        vocab_size=args.padded_vocab_size or global_vars.get_run_config().tokenizer.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        position_embedding_type=args.position_embedding_type,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        num_tokentypes=0,
        add_binary_head=False,
        pre_process=pre_process,
        post_process=post_process,
        **{name: value for name, value in placement.items() if name in known},
    )


def add_arguments(parser: Any) -> Any:
    parser.add_argument("--token-dropout", action="store_true", help="Zero the masked tokens' embeddings.")
    parser.add_argument("--packed", action="store_true", help="Fill each row with several proteins.")
    return parser


class MaskedProteins(torch.utils.data.Dataset):
    """A sample depends on its number alone, so a resumed run goes on where it stopped."""

    def __init__(self, proteins: esm2_data.IndexedProteins, samples: int) -> None:
        args, self.samples = get_args(), samples
        if args.packed:
            ranks = args.context_parallel_size
            self.sample = esm2_data.packed_proteins(proteins, args.seq_length, 1, args.seed, ranks)
        else:
            self.sample = esm2_data.masked_proteins(proteins, args.seq_length, 1, args.seed)

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, number: int) -> torch.Tensor:
        return torch.from_numpy(self.sample(int(number), 0))


def datasets_provider(sizes: list[int], vp_stage: int | None = None) -> list[MaskedProteins | None]:
    """Returns the data sets for training, validation and test, in the shares of --split."""
    index = _index()
    # Files come sorted by length or by family.
    order = np.random.default_rng(0).permutation(len(esm2_data.IndexedProteins(index)))
    shares = np.array([*map(float, get_args().split.replace("/", ",").split(",")), 0, 0][:3])
    held_out = np.ceil(shares[1:] / shares.sum() * len(order)).astype(int)
    parts = np.split(order, [len(order) - held_out.sum(), len(order) - held_out[1]])
    if not len(parts[0]):
        sys.exit(f"--split {get_args().split} leaves none of the {len(order)} proteins to train on.")
    print_rank_0(f"> proteins for training, validation and test: {', '.join(str(len(p)) for p in parts)}")
    return [
        MaskedProteins(esm2_data.IndexedProteins(index, rows), size) if len(rows) and size else None
        for rows, size in zip(parts, sizes, strict=True)
    ]


@functools.cache
def _index() -> Path:
    """Finds the FASTA file's index. If there is none, rank 0 writes it there or in --data-cache-path."""
    args = get_args()
    if len(args.data_path or ()) != 1:
        sys.exit("Give one FASTA file with --data-path.")
    fasta = Path(args.data_path[0])
    try:
        index = esm2_data.index_path(fasta, fasta.parent)
        if args.data_cache_path and not index.exists():
            index = esm2_data.index_path(fasta, Path(args.data_cache_path))
        if dist.get_rank() == 0 and not index.exists():
            esm2_data.write_index(fasta, index, on_progress=lambda: _from_rank_0(False))
    except (esm2_data.FastaError, OSError) as error:
        sys.exit(str(error))
    # A large file takes longer to index than one collective may wait, so the others wait in many short ones.
    while not _from_rank_0(True):
        pass
    return index


def _from_rank_0(done: bool) -> bool:
    message = [done]
    dist.broadcast_object_list(message, src=0)
    return message[0]


def forward_step(batches: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Any]:
    args, bert = get_args(), esm2_batch.unwrapped(model)
    if args.context_parallel_size > 1 and not args.packed:
        sys.exit("Context parallelism does not take ESM-2's padding mask. Add --packed.")
    tokens, targets, documents = next(batches).numpy().swapaxes(0, 1)
    packing = esm2_batch.packing_of(documents, torch.cuda.current_device()) if args.packed else None

    def on_gpu(rows: Any) -> torch.Tensor:
        return torch.from_numpy(packing.own(rows) if packing else rows.copy()).cuda(non_blocking=True)

    inputs, labels, visible = map(on_gpu, (tokens, targets, documents))
    scales = on_gpu(esm2_data.token_dropout_scales(tokens, documents)) if args.token_dropout else None
    labelled = labels != esm2_data.NO_LABEL

    def loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        total, count = (token_losses.float() * labelled).sum(), labelled.sum(dtype=torch.int)
        return total, count, {"lm loss": torch.stack([total.detach(), count.float()])}

    # Pipeline stages exchange tensors in the micro batch's shape, and packed layers work on a single row.
    if packing and not bert.pre_process:
        bert.encoder.input_tensor = bert.encoder.input_tensor.view(-1, 1, args.hidden_size)
    output = esm2_batch.run_bert(
        model, inputs, visible, lm_labels=labels.clamp(min=0), packing=packing, scales=scales
    )
    if packing and not bert.post_process:
        output = output.view(-1, len(tokens), args.hidden_size)
        output = make_viewless_tensor(output, requires_grad=True, keep_graph=True)
    return output, loss


def allow_resuming_with_pytorch_adam() -> None:
    """Megatron falls back to PyTorch's Adam without Transformer Engine or Apex, and mishandles its steps."""
    state_dict, load_state_dict = DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict

    def with_state(self: DistributedOptimizer) -> Any:
        """Megatron reads the step count before Adam has any state."""
        adam = self.optimizer
        if isinstance(adam, torch.optim.Adam | torch.optim.AdamW) and not adam.state:
            for weight in (weight for group in adam.param_groups for weight in group["params"]):
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                adam.state[weight] = {"step": torch.tensor(0.0), **moments}
        return state_dict(self)

    def with_separate_steps(self: DistributedOptimizer, saved: Any) -> None:
        """Megatron leaves the saved count in each group, and one stale tensor that all weights share."""
        load_state_dict(self, saved)
        adam = self.optimizer
        if isinstance(adam, torch.optim.Adam | torch.optim.AdamW):
            for group in adam.param_groups:
                for weight in group["params"]:
                    adam.state[weight]["step"] = torch.tensor(float(group["step"]))

    DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict = with_state, with_separate_steps


def allow_pytorch_norms() -> None:
    """Lets PyTorch's norm run under sequence parallelism and persist_layer_norm.

    Without Apex, BERT's head has PyTorch's norm, which refuses two settings that the other layers use.
    """
    build = WrappedTorchNorm.__new__

    def build_plain(cls: type, config: Any, *arguments: Any, **options: Any) -> Any:
        if not (config.sequence_parallel or config.persist_layer_norm):
            return build(cls, config, *arguments, **options)
        plain = copy.copy(config)
        plain.sequence_parallel = plain.persist_layer_norm = False
        norm = build(cls, plain, *arguments, **options)
        for parameter in norm.parameters():  # The mark has Megatron sum their gradients over tensor ranks.
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    WrappedTorchNorm.__new__ = build_plain


def main() -> None:
    allow_pytorch_norms()
    allow_resuming_with_pytorch_adam()
    datasets_provider.is_distributed = True  # type: ignore[attr-defined]  # every rank loads its own samples
    parts = {
        "train_valid_test_dataset_provider": datasets_provider,
        "model_provider": model_provider,
        "model_type": ModelType.encoder_or_decoder,
        "forward_step_func": forward_step,
    }
    if "args_defaults" in inspect.signature(pretrain).parameters:  # up to 0.17
        pretrain(**parts, extra_args_provider=add_arguments, args_defaults=DEFAULTS)
        return
    from megatron.training import argument_utils

    args = arguments.parse_and_validate_args(extra_args_provider=add_arguments, args_defaults=DEFAULTS)
    config = argument_utils.pretrain_cfg_container_from_args(args)
    if hasattr(global_vars, "set_run_config"):  # from 0.20
        global_vars.set_run_config(config)
        # From 0.21 on, `pretrain` does these itself.
        if len(inspect.signature(argument_utils.resolve_tokenizer_vocab_size).parameters) > 1:
            global_vars.initialize_runtime_services(args, training=True)
            argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    pretrain(config, **parts)


if __name__ == "__main__":
    main()
