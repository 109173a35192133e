"""vLLM flags and the GPUs that they call for. Ray, the chart and vLLM's parser must all agree."""

GPU_COUNTS = [
    ([], 1),
    (["--tensor-parallel", "2"], 2),
    (["--tensor_parallel_size=4"], 4),
    (["--te", "2", "--pipeline", "3"], 6),
    (["-t", "2", "-pp=2", "-pcp", "2"], 8),
    (["--prefill-context-parallel-size", "2"], 2),
    (["-tp", "2", "-dcp", "2"], 2),
    (["-tp", "8", "--enforce-eager", "--tensor-parallel-size", "02"], 2),
    (["--chat-template", "Use -tp 4 or --tensor-parallel-size=4"], 1),
    (["--served-model-name=-tp", "--max-model-len", "4"], 1),
]
