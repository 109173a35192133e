"""Finds a model's config.json, and reads from it what vLLM would: its context and precisions."""

import difflib
import importlib.util
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cluster.planning.flags import EngineFlags

# The values of --kv-cache-dtype that are modelled, each with the estimator's type of that size.
CACHE_TYPES = {
    **dict.fromkeys(["bfloat16", "float16"], "bfloat16"),
    **dict.fromkeys(["fp8", "fp8_e4m3", "fp8_e5m2"], "fp8"),
}
# The values of --quantization with which vLLM quantizes 16-bit weights as it loads them.
ONLINE_WEIGHT_TYPES = {"fp8": "fp8", "fp8_per_tensor": "fp8", "fp8_per_block": "fp8_block"}
SM100_GPUS = "b200", "b300", "gb200", "gb300"


class EstimatorError(ValueError):
    """The estimator cannot give what was asked, and why."""


class Checkpoint:
    """A model, by a bundled name or a folder."""

    def __init__(self, model: str) -> None:
        self.name = model_named(model)
        from aiconfigurator_core.sdk.utils import get_model_config_from_model_path

        try:
            self._parsed = get_model_config_from_model_path(self.name)
        except Exception as error:
            raise EstimatorError(f"The estimator cannot model {model}: {cause_of(error)}") from None
        self._config: dict[str, Any] = self._parsed["raw_config"]
        self._text: dict[str, Any] = self._config.get("text_config") or self._config

    @property
    def sizes(self) -> dict[str, Any]:
        """Such as `layers`, `hidden_size`, and `n` for the attention heads."""
        return dict(self._parsed)

    @property
    def has_experts(self) -> bool:
        from aiconfigurator_core.sdk import models

        return bool(models.check_is_moe(self.name))

    @property
    def context_tokens(self) -> int:
        """vLLM's default --max-model-len. Only these kinds of RoPE scaling stretch the config's."""
        rope = self._text.get("rope_parameters") or self._text.get("rope_scaling") or {}
        kind, tokens = rope.get("rope_type", rope.get("type")), self._parsed["context"]
        if kind == "longrope":
            return int(self._text.get("original_max_position_embeddings", tokens))
        return int(tokens * (rope.get("factor") or 1) if kind in ("linear", "dynamic") else tokens)

    def cache_type(self, flags: EngineFlags, gpu: str) -> str:
        """vLLM's cache has 16 bits, even beside FP8 weights, unless it is told otherwise."""
        architecture = self._parsed["architecture"]
        if architecture == "DeepseekV4ForCausalLM":
            return "fp8"  # Its attention takes no other.
        declared = self._config.get("kv_cache_quant_algo") == "fp8"
        preferred = architecture == "GlmMoeDsaForCausalLM" and gpu in SM100_GPUS
        return CACHE_TYPES.get(flags.kv_cache_dtype, "fp8" if declared or preferred else "bfloat16")

    def weight_type(self, flags: EngineFlags) -> str | None:
        """None keeps the checkpoint's own precision."""
        quantized = self._config.get("quant_algo")
        return None if quantized else ONLINE_WEIGHT_TYPES.get(flags.quantization or "")

    @property
    def cache_scale(self) -> float:
        """The estimator gives all of Nemotron-H's layers a KV cache. Only attention has one."""
        layers: str = getattr(self._parsed["extra_params"], "hybrid_override_pattern", "")
        return self._parsed["layers"] / layers.count("*") if "*" in layers else 1

    def not_modelled(self, flags: EngineFlags) -> Iterator[str]:
        """The values of `flags`, and the parts of this model, that the simulation goes without."""
        if flags.kv_cache_dtype not in ("auto", *CACHE_TYPES):
            yield f"--kv-cache-dtype {flags.kv_cache_dtype}"
        if flags.dtype not in ("auto", "bfloat16", "float16", "half"):
            yield f"--dtype {flags.dtype}"
        if flags.quantization and not (self._config.get("quant_algo") or self.weight_type(flags)):
            yield f"--quantization {flags.quantization}"
        if flags.pipeline_parallel_size > 1:
            yield "the overlap of a pipeline's stages (a replica may carry more)"
        text = self._text
        if "linear_attention" in (text.get("layer_types") or ()) or any(
            text.get(key) for key in ("mamba_num_heads", "linear_attn_config")
        ):
            yield "each stream's Mamba state (fewer streams fit, and fewer prefixes hit)"
        if text.get("block_configs"):
            yield "layers that differ from each other (the cache is larger than this estimate)"
        window = text.get("sliding_window") and text.get("use_sliding_window", True)
        if window or text.get("attention_chunk_size"):
            yield "the cache of sliding-window layers (all layers are simulated as one pool)"


def installed() -> bool:
    return importlib.util.find_spec("aiconfigurator_core") is not None


def model_named(name: str) -> str:
    """A local folder, a bundled model in any case, or one that Hugging Face's cache holds.

    Nothing is downloaded.
    """
    known = _bundled()
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if not (folder / "config.json").is_file():
            raise EstimatorError(f"The folder {name} has no config.json, so it is not a model.")
        return str(folder)
    if found := known.get(name.lower()) or _cached_folder(name):
        return found
    raise EstimatorError(
        f"{name!r} is neither a folder nor a model that the estimator knows. The nearest are "
        f"{', '.join(nearest(name, known.values()))}. For any other model, give --model a folder "
        "that holds its config.json."
    )


def twin_of(name: str) -> str | None:
    """The bundled model that `name` is a chat tuning of, or the other way round."""
    return next((model for model in _bundled().values() if _stem(model) == _stem(name)), None)


def cause_of(error: Exception) -> str:
    """One line from an error of the estimator's."""
    cause = str(error).strip().partition("\n")[0].rpartition("Error: ")[2]
    if isinstance(error, KeyError):
        return f"its config.json has no {cause}."
    if isinstance(error, json.JSONDecodeError):
        return f"its config.json is not JSON: {cause}."
    return cause


def nearest(name: str, known: Iterable[str]) -> list[str]:
    """The five most alike, whatever their case and owner."""

    def likeness(other: str) -> float:
        return difflib.SequenceMatcher(None, _stem(name), _stem(other)).ratio()

    return sorted(sorted(known), key=likeness, reverse=True)[:5]


def _stem(name: str) -> str:
    """Without the parts by which names often differ, and which say nothing of a model's speed."""
    return name.lower().rpartition("/")[2].removeprefix("meta-").replace("-instruct", "")


def _bundled() -> dict[str, str]:
    """The estimator's models, by their names in lower case."""
    if not installed():
        raise EstimatorError(
            "A model's step times need NVIDIA's estimator, on Python 3.11 to 3.13. "
            "Install it with: pip install 'aiconfigurator-core==0.12.*'"
        )
    # It logs a warning for each table of timings that it borrows, used by this model or not.
    logging.getLogger("aiconfigurator_core").setLevel(logging.CRITICAL)
    from aiconfigurator_core.sdk.common import DefaultHFModels

    return {model.lower(): model for model in sorted(DefaultHFModels)}


def _cached_folder(name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # It is not a name that the Hub allows.
        return None
    return str(Path(config).parent) if isinstance(config, str) else None
