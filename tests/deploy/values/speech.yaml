model: Qwen/Qwen3-Omni-30B-A3B-Instruct
vllm_args: [--tensor-parallel-size, 2]
speech:
  autoscaling: {max_replicas: 4}
  gpuResource: nvidia.com/mig-3g.40gb
