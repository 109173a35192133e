"""Finds what is wrong with a LoRA adapter from its files and the model's config, with no device.

Gateways and `paceline serve --check` run it. What only the loaded model can show is left to
`core/adapter_ranks.py`.
"""

import functools
import json
import math
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import torch
from vllm.config import LoRAConfig
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import is_base_embedding_weights, parse_fine_tuned_lora_name

from actors.config.settings import StartupError
from actors.engine import adapter_files, arguments
from actors.engine.adapter_fit import ModelOutline, Shape

# PEFT's options that change what an adapter computes, and that vLLM does not read.
UNREAD_OPTIONS = "arrow_config", "kasa_config", "trainable_token_indices"
EMBEDDINGS = re.compile(r"(^|\.)(embed_tokens|lm_head)$")
TOWERS = re.compile(r"(^|\.)(visual|vision_tower|vision_model|audio_tower|multi_modal_projector)\.")
# One pair of matrices holds all of a layer's experts, in layouts that only an engine tells apart.
FUSED_EXPERTS = re.compile(r"\.experts(\.base_layer|\.w\d)?$")
# Layers for multi-token prediction, which no adapter's request runs.
DRAFTER = re.compile(r"(^|\.)mtp\.")


class AdapterCheck:
    """Holds one model's flags, and its verdict on the last version of each adapter."""

    def __init__(self, model: str, flags: Sequence[str], groups: Sequence[Sequence[str]]) -> None:
        """`groups` are the further flags of each group of workers, if they differ."""
        self._arguments = own = arguments.parse(model, flags)
        self._groups = [arguments.parse(model, [*flags, *group]) for group in groups] or [own]
        self._token = own.hf_token if isinstance(own.hf_token, str) else None
        self._verdicts: dict[str, tuple[str, str | None]] = {}
        modules = own.lora_modules or []
        self._modules = {module.name: module for module in modules}
        self.flagged = {module.name: module.path for module in modules}
        """The source of each adapter that --lora-modules names."""
        if modules and not own.enable_lora:
            raise StartupError("--lora-modules needs --enable-lora.")
        if twice := [module.name for module in modules if self._modules[module.name] != module]:
            raise StartupError(f"--lora-modules gives two adapters the name {twice[0]}.")

    def examine(self, name: str, source: str) -> LoRARequest | str:
        """The adapter, or what to tell its clients. It blocks while it reads a new version."""
        try:
            adapter = adapter_files.identify(name, source, self._token)
            if self._verdicts.get(name, ("", None))[0] != adapter.lora_path:
                with adapter_files.private_copy(adapter, self._token) as folder:
                    self._verdicts[name] = adapter.lora_path, self._fault(Path(folder), self._base)
        except Exception as error:  # It may pass, as a failed download does, so it is not kept.
            return adapter_files.refusal(name, error)
        if fault := self._verdicts[name][1]:
            return adapter_files.refusal(name, fault)
        if self.flagged.get(name) != source:
            return adapter
        module, names = self._modules[name], self._arguments.served_model_name
        is_served = module.base_model_name in (names or [self._arguments.model])
        return msgspec.structs.replace(
            adapter,
            base_model_name=module.base_model_name if is_served else None,
            is_3d_lora_weight=module.is_3d_lora_weight,
        )

    @functools.cached_property
    def _base(self) -> ModelOutline:
        return ModelOutline(self._arguments)

    def _fault(self, folder: Path, base: ModelOutline) -> str | None:
        try:
            config, peft = _read_config(folder)
            for group in self._groups:
                _check_options(peft, group)
            shapes, effective = _read_weights(folder, peft, base)
            base.check(config, shapes)
            for group in self._groups:
                _check_flags(effective, group)
        except (ValueError, TypeError) as error:
            return str(error)
        return None


def _read_config(folder: Path) -> tuple[dict[str, Any], PEFTHelper]:
    try:
        config = dict(json.loads((folder / adapter_files.CONFIG_FILE).read_text()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"its {adapter_files.CONFIG_FILE} is no JSON object: {error}") from error
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise ValueError(f"its peft_type is {kind}, and only LORA is served.")
    if unread := [option for option in UNREAD_OPTIONS if config.get(option)]:
        raise ValueError(f"it has {unread[0]}, which vLLM does not implement.")
    peft = PEFTHelper.from_dict(config)
    if not all(map(math.isfinite, [peft.lora_alpha, *peft.alpha_pattern.values()])):
        raise ValueError("its lora_alpha is not a finite number.")
    return config, peft


def _check_options(peft: PEFTHelper, flags: Namespace) -> None:
    if (rank := max([peft.r, *peft.rank_pattern.values()])) > flags.max_lora_rank:
        raise ValueError(f"its rank is {rank}. Raise --max-lora-rank from {flags.max_lora_rank}.")
    peft.validate_legal(LoRAConfig(max_lora_rank=flags.max_lora_rank))


def _read_weights(
    folder: Path, peft: PEFTHelper, base: ModelOutline
) -> tuple[dict[str, Shape], list[str]]:
    """The shape of each module that it adapts, and those modules that it really changes."""
    pairs: dict[str, dict[bool, torch.Size]] = defaultdict(dict)
    untrained = set()
    for key, tensor in _tensors(adapter_files.weights_in(folder)):
        if DRAFTER.search(key):
            continue
        if is_base_embedding_weights(key):
            base.check_vocabulary(len(tensor))
            continue
        name, is_a = parse_fine_tuned_lora_name(key)
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise ValueError(f"{key} has values that are not finite floating-point numbers.")
        if ".lora_" in key:
            pairs[name][is_a] = tensor.shape
            if not tensor.any():
                untrained.add(name)
        elif base.generates:
            raise ValueError(f"it has a classifier's head, {key}, and this model generates text.")
    if not pairs:
        raise ValueError("it has no LoRA weights.")
    shapes = {}
    for name, pair in pairs.items():
        if len(pair) < 2:
            raise ValueError(f"{name} has only one of lora_A and lora_B.")
        if not FUSED_EXPERTS.search(name):
            a, b, (rank, _) = pair[True], pair[False], peft.get_rank_and_scaling(name)
            if (len(a), len(b), a[:1], b[1:]) != (2, 2, (rank,), (rank,)):
                raise ValueError(
                    f"its config gives {name} a rank of {rank}, but its matrices are "
                    f"{list(a)} and {list(b)}."
                )
            shapes[name] = Shape(a[1], b[0])
    return shapes, [name for name in pairs if name not in untrained]


def _tensors(file: Path) -> Iterator[tuple[str, torch.Tensor]]:
    try:
        if file.suffix == ".safetensors":
            with safetensors.safe_open(file, "pt") as opened:
                yield from ((key, opened.get_tensor(key)) for key in opened.keys())  # noqa: SIM118
        else:
            yield from torch.load(file, map_location="cpu", weights_only=True).items()
    except Exception as error:  # Unpickling raises errors of many kinds.
        raise ValueError(f"its {file.name} is cut short or corrupt: {error}") from error


def _check_flags(modules: Sequence[str], flags: Namespace) -> None:
    """vLLM would leave these modules as they are in the base model."""
    embeds = flags.enable_lora_embedding_modules or flags.lora_target_modules
    towers = flags.enable_tower_connector_lora or flags.language_model_only
    for name in modules:
        if EMBEDDINGS.search(name) and not embeds:
            raise ValueError(f"it adapts {name}, which needs --enable-lora-embedding-modules.")
        if TOWERS.search(name) and not towers:
            raise ValueError(f"it adapts {name}, which needs --enable-tower-connector-lora.")
