"""Loads what a speaker needs of a checkpoint. Of the thinker, that is only its embedding table."""

import json
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni
from transformers.utils import cached_file

from actors.config.settings import StartupError
from actors.engine.voices import speaking_config

EMBEDDING = "thinker.model.embed_tokens.weight"
NEEDED = "talker.", "code2wav.", EMBEDDING


class Sampling(NamedTuple):
    """The defaults are transformers'. A checkpoint's generation_config.json may have its own."""

    top_k: int = 50
    top_p: float = 1.0
    temperature: float = 0.9
    repetition_penalty: float = 1.05
    max_new_tokens: int = 4096


@dataclass(frozen=True)
class Weights:
    config: Any
    talker: Any
    code2wav: Any
    embedding: torch.Tensor
    sampling: Sampling


class LoneTalker(omni.Qwen3OmniMoeTalkerForConditionalGeneration):
    """transformers merges a checkpoint's experts only for the whole model, or by a class's name."""


register_checkpoint_conversion_mapping(
    LoneTalker.__name__, get_checkpoint_conversion_mapping("qwen2_moe")
)


def load(arguments: Namespace, device: torch.device) -> Weights:
    """`arguments` are the thinker's. Only the files that hold these weights are downloaded."""
    hub = {"revision": arguments.revision, "cache_dir": arguments.download_dir}
    hub["token"] = arguments.hf_token
    find = partial(cached_file, arguments.model, **hub)
    optional = partial(find, _raise_exceptions_for_missing_entries=False)
    config = speaking_config(arguments)
    files = {"model.safetensors"}
    if index := optional("model.safetensors.index.json"):
        places = json.loads(Path(index).read_bytes())["weight_map"]
        files = {file for name, file in places.items() if name.startswith(NEEDED)}
    tensors: dict[str, torch.Tensor] = {}
    for file in sorted(files):
        with safe_open(find(file), "pt") as shard:
            names = shard.keys()
            tensors |= {name: shard.get_tensor(name) for name in names if name.startswith(NEEDED)}
    dtype = tensors[EMBEDDING].dtype if device.type == "cuda" else torch.float32

    def part(kind: Any, own_config: Any, prefix: str) -> Any:
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        module, found = kind.from_pretrained(
            None, config=own_config, state_dict=own, dtype=dtype, output_loading_info=True
        )
        if missing := sorted(found["missing_keys"]):
            raise StartupError(f"{arguments.model} lacks the weight {prefix}{missing[0]}.")
        return module.to(device)

    saved = optional("generation_config.json")
    given = json.loads(Path(saved).read_bytes()) if saved else {}
    own = {name: given[key] for name in Sampling._fields if (key := f"talker_{name}") in given}
    return Weights(
        config,
        part(LoneTalker, config.talker_config, "talker."),
        part(omni.Qwen3OmniMoeCode2Wav, config.code2wav_config, "code2wav."),
        tensors[EMBEDDING].to(device, dtype),
        Sampling(**own),
    )
