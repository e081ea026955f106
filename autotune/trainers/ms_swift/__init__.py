"""ms-swift: reading a `megatron sft` command, and writing the flags to change in it."""
