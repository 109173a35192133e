"""A replica's host cache: vLLM's offloading, run as `scheduler.worker.host_cache` decides."""
