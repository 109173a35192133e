"""A stand-in for a GPU, under vLLM's real scheduler. For tests and benchmarks only.

`benchmarks.harness.servers.modelled_flags` gives the flags that select it, and
`benchmarks.harness.engines.ModelledEngine` runs it in this process. Either takes the arguments in
`presets`, to be a benchmark's device. Only `options` and `presets` can be imported without vLLM.
"""
