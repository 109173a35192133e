"""What a CPU can run: unsupported features, and the size of the KV cache."""

import math

import psutil
from vllm.config import VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from actors.common.resources import memory_bytes
from actors.engine.refusals import cpu_faults

GIB = 2**30
DEFAULT_KV_BYTES = GIB


def refuse_unsupported(config: VllmConfig) -> None:
    if faults := cpu_faults(config.parallel_config):
        raise ValueError(" ".join(faults))
    model = config.model_config
    connector = config.kv_transfer_config and config.kv_transfer_config.kv_connector
    unsupported = {
        f"{model.quantization} quantization": model.quantization is not None,
        "state-space or linear-attention layers": model.is_hybrid or model.is_attention_free,
        "latent attention (MLA)": model.use_mla,
        "an encoder-decoder model": model.is_encoder_decoder,
        "a KV connector": connector not in (None, "HostCacheConnector"),
    }
    if found := [feature for feature, used in unsupported.items() if used]:
        raise ValueError(
            f"Without a GPU, Paceline cannot serve with {' or '.join(found)}. "
            "Choose another model or setting, or use a machine with a GPU."
        )


def free_bytes(ranks: int) -> int:
    """Memory that a replica's ranks can still take between them, if each is as large as this one.

    A cgroup's own usage figure counts the page cache, which is full of weights after a download.
    """
    taken = ranks * psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, memory_bytes() - taken)


def check_room_for_weights(config: VllmConfig, free: int) -> None:
    """Fails with a message, because otherwise the kernel would kill the process while it loads."""
    model = config.model_config
    tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    shapes = [tensor["shape"] for name, tensor in tensors.items() if name != "__metadata__"]
    needed = sum(map(math.prod, shapes)) * model.dtype.itemsize
    needed //= config.parallel_config.nnodes
    if needed > free:
        raise ValueError(
            f"Too little memory: the weights of {model.model} take {needed / GIB:.1f} GiB as "
            f"{model.dtype}, and {free / GIB:.1f} GiB is free. Choose a smaller model."
        )


def kv_cache_bytes(requested: int | None, longest_request: int, free: int) -> int:
    """The size asked for, or else a modest one: other replicas may share the machine."""
    if requested is None:
        return min(max(DEFAULT_KV_BYTES, longest_request), free // 2)
    if requested > free:
        raise ValueError(
            f"Too little memory: --kv-cache-memory-bytes asks for {requested / GIB:.1f} GiB, and "
            f"{free / GIB:.1f} GiB is free. Lower it, or leave it out."
        )
    return requested
