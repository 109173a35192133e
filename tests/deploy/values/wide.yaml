model: deepseek-ai/DeepSeek-V3
vllm_args: [--data-parallel-size, 16, --enable-expert-parallel, --nnodes, 2]
host_cache: 400GiB
replicas: 2
