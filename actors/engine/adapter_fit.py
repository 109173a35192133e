"""Whether an adapter was made for a model, judged by the model's config alone.

PEFT names an adapter's modules as transformers does, so the model is built there, without weights.
Those names have moved between versions of transformers, and vLLM accepts several. So this refuses
only what no renaming explains.
"""

import json
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from vllm.engine.arg_utils import AsyncEngineArgs

# The sizes that tell models apart, and how far each may differ. A fine-tuned model may have added a
# few tokens to its base's, or padded their number.
SIZES = {"num_hidden_layers": 0, "hidden_size": 0, "vocab_size": 1024}


class Shape(NamedTuple):
    inputs: int
    outputs: int

    def __str__(self) -> str:
        return f"{self.inputs} inputs and {self.outputs} outputs"


class ModelOutline:
    """Holds the names and shapes of a model's modules, as far as transformers knows them."""

    def __init__(self, arguments: Namespace) -> None:
        self._model = model = AsyncEngineArgs.from_cli_args(arguments).create_model_config()
        self.generates: bool = model.runner_type == "generate"
        self._shapes = _shapes_of(model.hf_config)
        self._by_tail: dict[str, list[Shape | None]] = defaultdict(list)
        for name, shape in self._shapes.items():
            self._by_tail[_tail(name)].append(shape)
        self._kinds = set(map(_kind, self._by_tail))
        self._has_one_naming = (
            self._shapes
            and self.generates
            and not (model.is_multimodal_model or model.is_moe)
            and not hasattr(model.hf_config, "auto_map")
            and not get_checkpoint_conversion_mapping(model.hf_config.model_type)
        )

    def check(self, config: Mapping[str, Any], modules: Mapping[str, Shape]) -> None:
        """Raises `ValueError`. `config` is the adapter's, and `modules` are what it adapts."""
        for name, shape in modules.items():
            self._check_module(name, shape)
        self._check_depth(config, modules)
        self._check_stated_base(str(config.get("base_model_name_or_path") or ""))

    def check_vocabulary(self, tokens: int) -> None:
        """vLLM ignores the embeddings that PEFT saves with an adapter."""
        if tokens != (own := self._model.get_vocab_size()):
            raise ValueError(f"it has embeddings for {tokens} tokens, and the model for {own}.")

    def _check_module(self, name: str, shape: Shape) -> None:
        if name in self._shapes:
            candidates = [self._shapes[name]]
        else:
            candidates = self._by_tail.get(_tail(name), [])
            lacks_layer = not candidates and _kind(_tail(name)) in self._kinds
            if self._has_one_naming or lacks_layer:
                raise ValueError(f"it adapts {name}, and the model has no such module.")
        if candidates and None not in candidates and shape not in candidates:
            raise ValueError(
                f"its {name} has {shape}, and the model's has {candidates[0]}. "
                "It was made for another model."
            )

    def _check_depth(self, config: Mapping[str, Any], modules: Mapping[str, Shape]) -> None:
        """PEFT adapts its target modules in every layer, unless its config says otherwise."""
        targets = config["target_modules"]
        if (
            config.get("layers_to_transform") is not None
            or config.get("exclude_modules")
            or not isinstance(targets, list)
            or _layers(f".{target}" for target in targets)
        ):
            return
        kinds = set(map(_kind, modules))
        layers = sorted(_layers(name for name in self._shapes if _kind(name) in kinds))
        found = _layers(modules)
        if layers and layers[0] in found and layers[-1] not in found:
            raise ValueError(
                f"it has no weights for layer {layers[-1]}. It was made for a model with fewer "
                "layers, or its config needs layers_to_transform."
            )

    def _check_stated_base(self, name: str) -> None:
        """A name alone proves nothing: models are copied, renamed and quantized. Its config can."""
        try:
            file = Path(name, "config.json")
            if not file.is_absolute():
                file = Path(try_to_load_from_cache(name, file.name))
            stated = json.loads(file.read_text())
        except (OSError, TypeError, ValueError):
            return  # That model is not on this machine.
        stated = stated.get("text_config") or stated
        for key, leeway in SIZES.items():
            theirs, ours = stated.get(key), getattr(self._model.hf_text_config, key, None)
            if theirs and ours and abs(theirs - ours) > leeway:
                raise ValueError(
                    f"it was made for {name}, whose {key} is {theirs}. This model's is {ours}."
                )


def _shapes_of(config: Any) -> dict[str, Shape | None]:
    """Every module by its name, or nothing if transformers lacks this architecture."""
    try:
        with torch.device("meta"):
            model = getattr(transformers, config.architectures[0])(config)
    except Exception:  # vLLM has configs of its own, on which a constructor may fail in any way.
        return {}
    return {name: _shape_of(module) for name, module in model.named_modules()}


def _shape_of(module: torch.nn.Module) -> Shape | None:
    if isinstance(module, torch.nn.Linear):
        return Shape(module.in_features, module.out_features)
    if isinstance(module, torch.nn.Embedding):
        return Shape(module.num_embeddings, module.embedding_dim)
    return None


def _tail(name: str) -> str:
    """The part that renaming leaves alone: `layers.3.mlp.up_proj`, or `lm_head`."""
    found = re.search(r"[^.]+\.\d+\..*", name)
    return found[0] if found else name.rpartition(".")[2]


def _kind(name: str) -> str:
    """The same for one module in every layer."""
    return re.sub(r"\.\d+\.", ".N.", name)


def _layers(names: Iterable[str]) -> set[int]:
    return {int(found[1]) for name in names if (found := re.search(r"\.(\d+)\.", name))}
