"""A training script of one's own, on `megatron.training` from the megatron-core 0.20.1 wheel."""

import os
import sys

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.training import argument_utils, get_args, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args


class Repeats(torch.utils.data.Dataset):
    """Skewed tokens, each twice in a row."""

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        args = get_args()
        draws = torch.rand(args.seq_length, generator=torch.Generator().manual_seed(index))
        return (args.vocab_size**draws - 1).long().repeat_interleave(2)[: args.seq_length + 1]


def data_sets(sizes, vp_stage=None):
    return Repeats(), Repeats(), Repeats()


def forward_step(batches, model, return_schedule_plan=False):
    def mean_loss(losses):
        total, tokens = losses.float().sum(), torch.tensor(losses.numel(), dtype=torch.int, device="cuda")
        return total, tokens, {"lm loss": torch.stack([total.detach(), tokens.float()])}

    text = next(batches).cuda()
    inputs, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(inputs.size(1), device=inputs.device).expand_as(inputs)
    if (ranks := get_args().context_parallel_size) > 1:  # each takes an early and a late piece
        rank = parallel_state.get_context_parallel_rank()
        own = positions[0].view(2 * ranks, -1)[[rank, -1 - rank]].flatten()
        inputs, labels, positions = inputs[:, own], labels[:, own], positions[:, own]
    run = model.build_schedule_plan if return_schedule_plan else model
    return run(inputs, positions, None, labels=labels), mean_loss


def main(extra_flags=None, adapt=lambda model_config: None):
    args = parse_and_validate_args(extra_flags)
    if args.micro_batch_size > int(os.environ.get("LARGEST_MICRO_BATCH", 1000)):
        sys.exit(f"This script takes no micro batch of {args.micro_batch_size}.")
    if token := os.environ.get("DATA_TOKEN"):
        print(f"Fetching the data with {token}, of {len(token)} characters")
    kind = "hybrid" if args.hybrid_layer_pattern else "gpt"
    model_config = getattr(argument_utils, f"{kind}_config_from_args")(args)
    adapt(model_config)
    config = argument_utils.pretrain_cfg_container_from_args(args, model_config)
    global_vars.set_run_config(config)
    global_vars.initialize_runtime_services(args, training=True)
    argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    data_sets.is_distributed = True
    pretrain(config, data_sets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main()
