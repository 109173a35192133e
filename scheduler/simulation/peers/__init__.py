"""The baselines: vLLM's stock scheduler behind the routers that people use today."""
