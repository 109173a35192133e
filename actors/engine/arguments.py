"""Reads vLLM's own flags, and refuses by name those that Paceline cannot honour."""

import math
import re
import secrets
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from actors.settings import StartupError
from actors.vllm_flags import PARALLEL_SIZES, is_flag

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
    "use --replicas for more engines": (
        "data_parallel",
        "headless",
        "enable_elastic_ep",
        "enable_fault_tolerance",
    ),
    "use --gateways for more API servers": ("api_server_count",),
    "Ray places each replica within one node, and picks its GPUs": (
        "nnodes",
        "node_rank",
        "master_",
        "device_ids",
    ),
    "Paceline speaks plain HTTP over TCP; put a proxy in front of it": ("ssl_", "uds", "grpc"),
    "only the documented routes are served": (
        "enable_sleep_mode",
        "enable_scale_out",
        "enable_tokenizer_info_endpoint",
        "enable_server_load_tracking",
        "tokens_only",
        "profiler_config",
        "weight_transfer_config",
    ),
    "LoRA adapters are not supported; merge the adapter into the model": (
        "enable_lora",
        "lora_modules",
        "default_mm_loras",
    ),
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


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments:"):
            # Only the flags are quoted: the value of a misspelt --api-key is still a key.
            flags = " ".join(filter(is_flag, message.split()))
            message = f"unrecognized arguments: {flags or 'a word that follows no flag'}"
        if message.startswith(("unrecognized arguments:", "ambiguous option:")):
            message = re.sub(r"=\S*", "", message)
        raise StartupError(f"Bad vLLM flag: {message}")


def parse(model: str, flags: Sequence[str]) -> Namespace:
    if not current_platform.device_type:
        # A gateway's node may have no platform at all, and the parser's defaults need one.
        current_platform.device_type = "cpu"
    parser = make_arg_parser(_Parser(allow_abbrev=True))
    # vLLM's default seed is 0, with which all replicas would sample the same "random" answers. The
    # ranks of one replica still agree, because they get this seed through the engine's config.
    parser.set_defaults(seed=secrets.randbits(32))
    arguments, defaults = parser.parse_args(list(flags)), parser.parse_args([])
    if arguments.model_tag is not None:
        raise StartupError(f"{arguments.model_tag!r} follows no flag. The model is {model!r}.")
    for name, value in vars(arguments).items():
        if value != getattr(defaults, name) and (reason := _reason_to_refuse(name, value)):
            raise StartupError(f"--{name.replace('_', '-')} cannot be used: {reason}.")
    arguments.model = model
    try:
        validate_parsed_serve_args(arguments)
    except (TypeError, ValueError) as error:
        raise StartupError(f"Bad vLLM flag: {error}") from error
    return arguments


def gpus_needed(arguments: Namespace) -> int:
    return math.prod(getattr(arguments, flag.attribute) for flag in PARALLEL_SIZES)


def check_gpus(arguments: Namespace, reserved: int) -> None:
    """Ray reserved GPUs from `actors.vllm_flags`, which cannot see into a vLLM --config file."""
    if reserved and (needed := gpus_needed(arguments)) != reserved:
        raise StartupError(
            f"vLLM's flags call for {needed} GPUs for each replica, but Ray reserved {reserved}. "
            "Give the parallel sizes directly in vllm_args, as in --tensor-parallel-size 2."
        )


def _reason_to_refuse(name: str, value: object) -> str | None:
    if name == "enable_chunked_prefill" and value is False:
        return "Paceline always cuts prompts into chunks"
    if name == "distributed_executor_backend" and value in ("ray", "external_launcher"):
        return "each replica runs its GPUs from one process tree; leave the flag out"
    return next((why for why, starts in UNSUPPORTED.items() if name.startswith(starts)), None)
