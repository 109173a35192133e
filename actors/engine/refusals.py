"""The flags and variables of `vllm serve` that Paceline cannot honour, and why.

All others work as they do in vLLM. `test_arguments.py` fails when a new vLLM has one for its HTTP
server that nobody has looked at.
"""

import os
from typing import Any

# Each reason for refusing a flag, with the prefixes of the flag names that it applies to.
UNSUPPORTED = {
    "Paceline plans each step itself; set --gap-ms, --ttft-ms or --chunk-size instead": (
        "scheduler_cls",
        "long_prefill_token_threshold",
        "cache_aware_admission",
        "prefill_schedule_interval",
        "max_num_scheduled_tokens",
        "scheduler_reserve_full_isl",
    ),
    "set the queue's bounds under `limits` in --config": ("max_num_queued",),
    "it is for a further node: give only the first node's command, and Ray starts the rest": (
        "headless",
        "node_rank",
        "data_parallel_rank",
        "data_parallel_start_rank",
    ),
    "a replica's ranks are started and replaced together; use --replicas or `autoscaling`": (
        "data_parallel_multi_port",
        "data_parallel_supervisor_",
        "dp_supervisor_",
        "elastic_ep_",
        "enable_elastic_ep",
        "enable_fault_tolerance",
    ),
    "use --gateways for more API servers": ("api_server_count",),
    "Ray picks each replica's GPUs": ("device_ids",),
    "Paceline speaks HTTP over TCP; put a proxy in front of it": ("uds", "grpc"),
    "set `timeouts.gateway_drain_s` in --config": ("shutdown_timeout",),
    "only the documented routes are served": (
        "enable_sleep_mode",
        "enable_scale_out",
        "enable_tokenizer_info_endpoint",
        "enable_server_load_tracking",
        "enable_offline_docs",
        "cohere_is_reasoning_model",
        "tokens_only",
        "profiler_config",
        "weight_transfer_config",
    ),
    "name the adapter as a request's `model` instead": ("default_mm_loras",),
    "a request must be self-contained, so that it can fail over to another worker": (
        "enable_prompt_embeds",
        "mm_encoder_only",
        "mm_tensor_",
        "ec_transfer_config",
    ),
    "prompts and answers never reach Paceline's logs": (
        "enable_log_requests",
        "enable_log_outputs",
    ),
    "give it to Paceline itself, as a flag or a key of its configuration": (
        "host",
        "port",
        "api_key",
    ),
}

UNSUPPORTED_VARIABLES = {
    "only the documented routes are served": (
        "VLLM_ENABLE_COHERE_API",
        "VLLM_SERVER_DEV_MODE",
    ),
    "prompts and answers never reach Paceline's logs": (
        "VLLM_DEBUG_LOG_API_SERVER_RESPONSE",
        "VLLM_REQUEST_BODY_LOG_LEVEL",
    ),
    "it would reach one gateway only; change `adapters` in the configuration": (
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    ),
    "a stored response would be found on only one gateway": ("VLLM_ENABLE_RESPONSES_API_STORE",),
    "gateways run vLLM's Python server": ("VLLM_USE_RUST_FRONTEND",),
    "use --replicas for more engines": ("VLLM_ELASTIC_EP_DRAIN_REQUESTS",),
    "two clients' requests could then share an id": ("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION",),
    "no statistics are logged; use /metrics or `paceline status`": ("VLLM_LOG_STATS_INTERVAL",),
    "gateways fetch media themselves, to check each redirect": ("VLLM_MEDIA_CONNECTOR",),
}
# These values ask for what Paceline does anyway.
HARMLESS_VALUES = ("", "0", "false", "off", "http")


def variable_faults() -> list[str]:
    return [
        f"{name} cannot be used: {reason}."
        for reason, names in UNSUPPORTED_VARIABLES.items()
        for name in names
        if os.environ.get(name, "").lower() not in HARMLESS_VALUES
    ]


def cpu_faults(parallel: Any) -> list[str]:
    """The ways to split a model that only GPUs run, in vLLM's parsed flags or `ParallelConfig`."""
    used = {
        f"--{kind}-parallel-size": getattr(parallel, f"{kind}_parallel_size".replace("-", "_")) > 1
        for kind in ("pipeline", "prefill-context", "decode-context")
    }
    used["--tensor-parallel-size within data-parallel ranks"] = (
        parallel.enable_expert_parallel
        and min(parallel.data_parallel_size, parallel.tensor_parallel_size) > 1
    )
    return [
        f"{flag} cannot be used on the CPU: use tensor or data parallelism alone."
        for flag, is_used in used.items()
        if is_used
    ]


def scheduler_faults(config: Any) -> list[str]:
    """For a `VllmConfig`, in which vLLM names a scheduler if the model cannot use its usual one."""
    if config.scheduler_config.scheduler_cls is None:
        return []
    model, needed = config.model_config, config.scheduler_config.get_scheduler_cls().__name__
    return [
        f"{model.model} cannot be served: {model.architecture} needs vLLM's {needed}, and Paceline "
        "plans each step itself. Use `vllm serve` for it."
    ]


def reason_to_refuse(name: str, value: object, default: object) -> str | None:
    if name == "enable_chunked_prefill" and value is False:
        return "Paceline cuts prompts into chunks wherever the model allows it"
    if name == "distributed_executor_backend" and value in ("ray", "external_launcher"):
        return "Ray places whole workers; leave the flag out, and give --nnodes to span nodes"
    if not value and not default:
        return None  # It turns off what is off already, as `enable-lora: false` does.
    return next((why for why, starts in UNSUPPORTED.items() if name.startswith(starts)), None)
