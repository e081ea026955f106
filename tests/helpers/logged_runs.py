"""Logs of a small Llama on 8 GPUs, in the forms that Megatron-LM and its forks print."""

SETTINGS = {
    "add_bias_linear": False,
    "attention_dropout": 0.0,
    "bf16": True,
    "ffn_hidden_size": 8192,
    "global_batch_size": 64,
    "hidden_dropout": 0.0,
    "hidden_size": 3072,
    "max_position_embeddings": 4096,
    "micro_batch_size": 2,
    "normalization": "RMSNorm",
    "num_attention_heads": 24,
    "num_layers": 28,
    "padded_vocab_size": 32000,
    "position_embedding_type": "rope",
    "seq_length": 4096,
    "swiglu": True,
    "use_distributed_optimizer": True,
    "world_size": 8,
}
STEP = " iteration {number:8}/  1000 | elapsed time per iteration (ms): {ms:.1f} | global batch size:    64 |"


def dump(**changes):
    lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in (SETTINGS | changes).items()]
    return [f"{'-' * 24} arguments {'-' * 24}", *lines, f"{'-' * 20} end of arguments {'-' * 21}"]


def steps(ms, count=8, form=STEP):
    return [form.format(number=number, ms=ms) for number in range(1, count + 1)]


def gpu_error(allocated, unallocated, requested=2.0, capacity=79.11, others=0.0):
    process = allocated + unallocated + 2
    free_mib = (capacity - process - others) * 1024
    return (
        f"[rank2]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested:.2f} GiB. GPU 2 "
        f"has a total capacity of {capacity:.2f} GiB of which {free_mib:.2f} MiB is free. Including "
        f"non-PyTorch memory, this process has {process:.2f} GiB memory in use. Of the allocated memory "
        f"{allocated:.2f} GiB is allocated by PyTorch, and {unallocated:.2f} GiB is reserved by PyTorch but "
        "unallocated."
    )


def write(folder, *parts):
    lines = [line for part in parts for line in ([part] if isinstance(part, str) else part)]
    (path := folder / "train.log").write_text("\n".join(lines) + "\n")
    return path
