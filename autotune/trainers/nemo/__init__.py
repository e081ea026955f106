"""NeMo 1, NeMo 2 and BioNeMo, which autotune only exports to."""

# These came after the last Megatron-Core that NeMo runs on, or NeMo has no place for them.
NOT_IN_NEMO = (
    *("use_megatron_fsdp", "data_parallel_sharding_strategy", "megatron_fsdp_main_grads_dtype"),
    *("fp8_param_gather", "fp4_param_gather", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"),
    *("cuda_graph_impl", "cuda_graph_modules", "fine_grained_activation_offloading", "offload_modules"),
    *("moe_flex_dispatcher_backend", "moe_paged_stash", "moe_expert_rank_capacity_factor"),
    *("use_transformer_engine_op_fuser", "moe_router_padding_for_quantization"),
    *("overlap_moe_expert_parallel_comm", "delay_wgrad_compute", "use_fused_weighted_squared_relu"),
)
