# For a large backbone with LoRA, which stage 1 trains through. With a frozen backbone, ddp.yaml is faster.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  # Every process needs the whole backbone for feature extraction.
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
