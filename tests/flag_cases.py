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

# Flags, and for one stated replica: its workers, the GPUs of each, and how many are in a gang.
SPREADS = [
    (["-tp", "16", "--nnodes", "2"], 2, 8, 2),
    (["-tp", "4", "-pp", "2", "-n=2"], 2, 4, 2),
    (["-dp", "8", "-ep"], 1, 8, 1),
    (["-dp", "16", "-dpl", "8", "--enable-expert-parallel"], 2, 8, 2),
    (["-dp", "2", "-tp", "8", "--nnodes", "4", "-ep"], 4, 4, 4),
    (["--data-parallel-size", "4", "-tp", "2"], 4, 2, 1),
    (["-dp", "4", "-ep", "--no-enable-expert-parallel", "--nnodes", "2"], 4, 1, 1),
    (["-dp", "2", "-tp", "16", "--nnodes", "4"], 4, 8, 2),
]
