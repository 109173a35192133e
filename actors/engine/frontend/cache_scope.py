"""Keeps each caller to its own caches, so that none is answered from, or learns of, another's.

Every cache is keyed through `scoped`. The hooks are below the routes, so no route can miss them.

| Cache | Its key is |
|---|---|
| Prefix blocks, on a device or offloaded; admission's index; compiled grammars | The salt |
| Preprocessed media, and the encoder's outputs | A media item's hash |
| Downloads (`media.py`) and grammars' verdicts (`grammars.py`) | `scoped` of a URL or a grammar |

A stream that fails over is sent again as the same bytes, which hold its salt and hashes.
"""

import contextvars
import hashlib
from concurrent.futures import Executor
from typing import Any

from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM

from actors.api.caller import CALLER, Caller


def scoped(caller: Caller, name: str | None) -> str:
    """`name` as a key that only callers with the same scope and salt can arrive at.

    What a client chooses goes only into the part after the dot. The part before it is the scope's.
    """
    return f"{_digest(caller.cache_scope)}.{_digest((caller.cache_salt, name))}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def keep_callers_apart(engine: AsyncLLM) -> None:
    """Call it after vLLM's warm-up. From then on, work that has no caller raises."""
    _salt_requests(engine.input_processor)
    # Relies on the renderer, and the pooling routes, having no other threads that hash media.
    _carry_caller_to(engine.renderer._executor)
    _carry_caller_to(engine.renderer._mm_executor)
    if engine.renderer.mm_processor is not None:
        _scope_media(engine.renderer.mm_processor)


def _salt_requests(input_processor: Any) -> None:
    """Relies on `AsyncLLM` calling `assign_request_id` once for each prompt, before it is sent."""
    assign = input_processor.assign_request_id

    def assign_and_salt(request: EngineCoreRequest) -> None:
        assign(request)
        caller = CALLER.get()
        if caller.cache_scope or caller.cache_salt or request.cache_salt:
            request.cache_salt = scoped(caller, request.cache_salt)

    input_processor.assign_request_id = assign_and_salt


def _scope_media(processor: Any) -> None:
    """Relies on each item's hash, whether of its contents or its `uuid`, starting from this one."""
    hashes_of = processor._get_base_mm_hashes

    def scoped_hashes_of(inputs: Any) -> dict[str, list[str]]:
        caller, by_kind = CALLER.get(), hashes_of(inputs)
        return {kind: [scoped(caller, one) for one in hashes] for kind, hashes in by_kind.items()}

    processor._get_base_mm_hashes = scoped_hashes_of


def _carry_caller_to(threads: Executor) -> None:
    submit = threads.submit

    def submit_in_context(work: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(contextvars.copy_context().run, work, *args, **kwargs)

    threads.submit = submit_in_context  # type: ignore[method-assign]
