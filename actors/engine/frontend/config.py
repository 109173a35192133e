"""The part of vLLM's config that a gateway needs to check and prepare a request as a worker's own
API server would. The rest depends on a device, which a gateway may not have."""

from argparse import Namespace

import torch
from vllm.config import LoRAConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs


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
    if engine_args.enable_lora:
        config.lora_config = LoRAConfig(max_lora_rank=engine_args.max_lora_rank)
    config.cache_config.kv_sharing_fast_prefill = engine_args.kv_sharing_fast_prefill
    config.scheduler_config.stream_interval = engine_args.stream_interval or 1
    # Any worker may get a request, so each must carry its media in full. Relies on vLLM doing that
    # when `_api_process_count` is over 1. At 1, it omits the media that it has sent before.
    config.parallel_config._api_process_count = 2
    return config
