"""Reads a LoRA adapter beside the steps, and adds it on all of an engine's ranks or on none.

vLLM skips the weights for which it finds no layer, and pads those that are too small with zeros.
So each rank checks that all of the adapter applies.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore


class _Outcome(NamedTuple):
    error: str = ""
    unused: frozenset[str] = frozenset()
    """The adapter's modules that this rank has no layer for. Another rank may have."""


# In each rank's process: the adapters that are being read, or have been and are not yet added.
_READER = ThreadPoolExecutor(1, "adapter-reader")
_reads: dict[int, Future[tuple[LoRAModel, _Outcome]]] = {}


def is_read(core: EngineCore, adapter: LoRARequest) -> bool:
    """The first call begins the read. Follow it with `add_on_every_rank`, or with `forget`."""
    return all(core.collective_rpc(_poll, args=(adapter,)))


def forget(core: EngineCore, adapter: int) -> None:
    core.collective_rpc(_forget, args=(adapter,))


def add_on_every_rank(core: EngineCore, adapter: int) -> None:
    """Raises `ValueError`, having left the adapter on no rank."""
    outcomes: list[_Outcome] = core.collective_rpc(_add, args=(adapter,))
    faults = [outcome.error for outcome in outcomes if outcome.error]
    if unused := frozenset.intersection(*(outcome.unused for outcome in outcomes)):
        faults.append(
            f"vLLM would ignore {len(unused)} of its modules, such as {min(unused)}. The model has "
            "no such module, or does not adapt it under its flags: see --lora-target-modules, "
            "--enable-lora-embedding-modules and --enable-tower-connector-lora."
        )
    if faults:
        core.remove_lora(adapter)
        raise ValueError(faults[0])


def _poll(worker: Any, adapter: LoRARequest) -> bool:
    if adapter.lora_int_id not in _reads:
        _reads[adapter.lora_int_id] = _READER.submit(_read, worker, adapter)
    return _reads[adapter.lora_int_id].done()


def _forget(_worker: Any, adapter: int) -> None:
    _reads.pop(adapter).cancel()


def _read(worker: Any, adapter: LoRARequest) -> tuple[LoRAModel, _Outcome]:
    """The slow half of vLLM's `add_adapter`. Relies on it changing nothing that a step uses."""
    if worker.device.type != "cpu":
        torch.accelerator.set_device_index(worker.device)  # Pinning memory uses this thread's.
    manager = (loader := worker.model_runner.lora_manager)._adapter_manager
    manager._create_merged_loras_inplace(read := loader._load_adapter(adapter))
    return read, _Outcome(next(_misfits(manager, read), ""), _unused(worker, manager, read))


def _add(worker: Any, adapter: int) -> _Outcome:
    """The other half, which copies it to the device. It runs on each rank, and never raises.

    vLLM stops reading the ranks' replies at the first exception, and would take the others for
    those of the next step. Relies on vLLM keeping loaded adapters in `_registered_adapters`.
    """
    try:
        read, outcome = _reads.pop(adapter).result()
        manager = worker.model_runner.lora_manager._adapter_manager
        manager._registered_adapters[adapter] = read
        manager.activate_adapter(adapter)
    except Exception as error:
        return _Outcome(str(error) or repr(error))
    return outcome


def _misfits(manager: LoRAModelManager, loaded: LoRAModel) -> Iterator[str]:
    """Relies on `_get_lora_layer_weights` being how vLLM finds a layer's weights."""
    for name, layer in manager.modules.items():
        if not (weights := manager._get_lora_layer_weights(loaded, name)):
            continue
        dtype = manager.lora_config.lora_dtype
        if dtype == torch.float16 and not all(m.isfinite().all() for m in _matrices(weights)):
            yield f"its weights for {name} are too large for float16."
        if isinstance(layer, BaseLinearLayerWithLoRA) and not _fits(weights, layer.base_layer):
            yield f"its weights do not have the shape of {name}. It was made for another model."


def _fits(weights: LoRALayerWeights, linear: Any) -> bool:
    a, b = _listed(weights.lora_a), _listed(weights.lora_b)
    if any(part is not None and part.shape[1] != linear.input_size for part in a):
        return False
    if linear.tp_size > 1:
        return True  # The output sizes then count the heads that several ranks repeat.
    sizes = linear.output_sizes if len(b) > 1 else [linear.output_size]
    # vLLM itself checks parts that each span several of a layer's outputs.
    return len(b) != len(sizes) or all(
        part is None or len(part) == size for part, size in zip(b, sizes, strict=True)
    )


def _unused(worker: Any, manager: LoRAModelManager, loaded: LoRAModel) -> frozenset[str]:
    """Leaves out those that would change nothing: untrained ones, and a tower's that never runs."""
    names = [*manager.modules, *(f"{name}.base_layer" for name in manager.modules)]
    names += [part for parts in manager.packed_modules.values() for part in parts]
    used = {id(manager._get_lora_layer_weights(loaded, name)) for name in names}
    idle: tuple[str, ...] = ()
    if manager.supports_mm and worker.model_config.multimodal_config.language_model_only:
        idle = (*manager.mm_mapping.tower_model, *manager.mm_mapping.connector)
    return frozenset(
        name
        for name, weights in loaded.loras.items()
        if id(weights) not in used
        and not name.startswith(idle)
        and all(matrix.any() for matrix in _matrices(weights))
    )


def _listed(matrices: Any) -> list[torch.Tensor | None]:
    """A layer that packs several modules has a list, with None for each that is not adapted."""
    return matrices if isinstance(matrices, list) else [matrices]


def _matrices(weights: LoRALayerWeights) -> list[torch.Tensor]:
    return [m for m in [*_listed(weights.lora_a), *_listed(weights.lora_b)] if m is not None]
