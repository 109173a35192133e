"""The part of vLLM's config that a gateway needs to check and prepare a request as a worker's own
API server would. The rest depends on a device, which a gateway may not have."""

import dataclasses
from argparse import Namespace

import torch
from vllm.config import LoRAConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs

# What vLLM gives an encoder on an H100. It holds until the workers have reported their own.
USUAL_MEDIA_TOKENS = 8192
# The settings of `LoRAConfig` whose flags have other names.
LORA_FLAGS = {
    "split_k_reduction": "lora_split_k_reduction",
    "target_modules": "lora_target_modules",
    "enable_embedding_modules": "enable_lora_embedding_modules",
}


def gateway_config(arguments: Namespace) -> VllmConfig:
    engine_args = AsyncEngineArgs.from_cli_args(arguments)
    model = engine_args.create_model_config()
    # vLLM would check the quantization against this node's device. Only the worker's matters.
    model.quantization = None
    if engine_args.dtype == "auto":
        # Media is cast to this. It is what a GPU would choose, until the workers report their own.
        saved_as_float16 = model.hf_config.dtype == torch.float16
        model.dtype = torch.float16 if saved_as_float16 else torch.bfloat16
    # Relies on this method deriving `reasoning_config` from --reasoning-parser.
    engine_args._set_default_reasoning_config_args()
    config = VllmConfig(
        model_config=model,
        logging_config=engine_args.create_logging_config(),
        structured_outputs_config=engine_args.create_structured_outputs_config(),
        reasoning_config=engine_args.reasoning_config,
    )
    # These are set afterwards, so that vLLM does not check them against this node's device.
    config.observability_config = engine_args.create_observability_config()
    config.watermark_config = engine_args.create_watermark_config()
    config.lora_config = _lora_config(engine_args) if engine_args.enable_lora else None
    # Prefix caching stays on here whatever the flags say. With it and the cache of media both off,
    # vLLM would name media by a count, and two gateways would give different media one name.
    config.cache_config.kv_sharing_fast_prefill = engine_args.kv_sharing_fast_prefill
    scheduler = config.scheduler_config
    scheduler.stream_interval = engine_args.stream_interval or 1
    scheduler.enable_chunked_prefill &= model.is_chunked_prefill_supported
    # A prompt that cannot be cut must have room for all its media at once.
    usual = max(USUAL_MEDIA_TOKENS, 0 if scheduler.enable_chunked_prefill else model.max_model_len)
    scheduler.encoder_cache_size = (
        engine_args.encoder_cache_size or engine_args.max_num_batched_tokens or usual
    )
    # Any worker may get a request, so each must carry its media in full. Relies on vLLM doing that
    # when `_api_process_count` is over 1. At 1, it omits the media that it has sent before.
    config.parallel_config._api_process_count = 2
    return config


def _lora_config(engine_args: AsyncEngineArgs) -> LoRAConfig:
    """vLLM builds this only as part of an engine's whole config."""
    names = [field.name for field in dataclasses.fields(LoRAConfig)]
    values = {name: getattr(engine_args, LORA_FLAGS.get(name, name)) for name in names}
    return LoRAConfig(**values | {"max_cpu_loras": max(values["max_cpu_loras"] or 0, 0) or None})
