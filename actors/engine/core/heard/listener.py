"""The part in the engine: which rows a spoken request needs, and a cache of those already taken.

A prefix hit skips its tokens, and their states with them. So a request may hit only as far as this
cache has the states of its media. Relies on `Request.prefix_cache_hit_limit`.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from cachetools import LRUCache
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.executor import Executor
from vllm.v1.request import Request

from actors.common.messages import Heard
from actors.config.settings import StartupError
from actors.engine.core.heard import tap
from actors.engine.voices import speaking_config
from scheduler.worker.chunks import Chunk

# Of Qwen3-Omni's states, that is nearly three hours of speech.
CACHE_BYTES = 512 << 20
LAYER_KEY = "paceline_heard_layer"


def tapped(config: VllmConfig) -> Callable[[VllmConfig], Executor]:
    """Makes an executor whose ranks have a `Tap`, before they compile or capture their model."""
    parallel, speculation = config.parallel_config, config.speculative_config
    if parallel.world_size > parallel.tensor_parallel_size:
        raise StartupError("`speech` does not work with pipeline or context parallelism.")
    if speculation and speculation.uses_aux_hidden_states:
        raise StartupError("`speech` does not work with a drafter that reads hidden states too.")
    layer = speaking_config(config.model_config).talker_config.accept_hidden_layer
    # A graph that was compiled without this output must not be taken from the cache.
    config.additional_config = {**config.additional_config, LAYER_KEY: layer}

    def make(config: VllmConfig) -> Executor:
        executor = Executor.get_class(config)(config)
        executor.collective_rpc(tap.install, args=(layer,))
        return executor

    return make


class _Span(NamedTuple):
    """The tokens of one media item, or of several that are interleaved."""

    start: int
    end: int
    key: bytes
    known: Heard | None


class Listener:
    """Holds the spans of each spoken request that has yet to give a token."""

    def __init__(self, executor: Any) -> None:
        self.spans: dict[str, list[_Span]] = {}
        self._executor = executor
        self._known: LRUCache[bytes, Heard] = LRUCache(CACHE_BYTES, lambda item: len(item.states))

    def add(self, request: Request) -> None:
        spans = [_Span(*span, self._known.get(span[2])) for span in _spans_of(request)]
        if spans:
            self.spans[request.request_id] = spans
        if lacking := [span.start for span in spans if span.known is None]:
            limit = request.prefix_cache_hit_limit
            request.prefix_cache_hit_limit = lacking[0] if limit is None else min(limit, lacking[0])

    def mark(self, step: SchedulerOutput, chunks: Sequence[Chunk]) -> None:
        """Names the rows of this step that the ranks are to copy."""
        step.wanted_states = [
            tap.Wanted(chunk.id, start, end - start, start - chunk.start)
            for chunk in chunks
            for span in self.spans.get(chunk.id, ())
            if span.known is None
            and (start := max(span.start, chunk.start))
            < (end := min(span.end, chunk.start + chunk.tokens))
        ]

    def heard_before(self, outputs: Sequence[EngineCoreOutput], client: int) -> Iterator[Heard]:
        """What is to be sent before these outputs, of the requests whose first tokens they have."""
        for output in outputs:
            if output.new_token_ids and output.request_id in self.spans:
                for heard in self._take(output.request_id):
                    yield msgspec.structs.replace(heard, id=output.request_id, client=client)
            elif output.finish_reason is not None:
                self.spans.pop(output.request_id, None)

    def _take(self, request_id: str) -> Iterator[Heard]:
        spans, pieces = self.spans.pop(request_id), []
        if any(span.known is None for span in spans):
            pieces = self._executor.collective_rpc(tap.take, args=(request_id,))[0]
        for start, end, key, heard in spans:
            if heard is None:
                heard = _joined(start, [piece for piece in pieces if start <= piece.start < end])
                if len(heard.states) <= CACHE_BYTES:
                    self._known[key] = heard
            yield heard


def _spans_of(request: Request) -> Iterator[tuple[int, int, bytes]]:
    """Like a block's hash, a key covers the salt, the adapter, and all tokens before its end."""
    spans: list[tuple[int, int, list[str]]] = []
    for item in sorted(request.mm_features, key=lambda item: item.mm_position.offset):
        start, end = item.mm_position.offset, item.mm_position.offset + item.mm_position.length
        names = [item.identifier]
        if spans and start < spans[-1][1]:
            start, earlier_end, earlier = spans.pop()
            end, names = max(end, earlier_end), earlier + names
        spans.append((start, end, names))
    origin = request.cache_salt, request.lora_request and request.lora_request.lora_int_id
    chain, hashed = hashlib.sha256(ascii(origin).encode()), 0
    for start, end, names in spans:
        chain.update(array("i", request.prompt_token_ids[hashed:end]))
        chain.update(ascii((start, names)).encode())
        hashed = end
        yield start, end, chain.digest()


def _joined(start: int, pieces: Sequence[tap.Piece]) -> Heard:
    states = torch.cat([piece.states for piece in pieces])
    positions = torch.cat([piece.positions for piece in pieces], 1)
    as_bytes = (own.view(torch.uint8).numpy().tobytes() for own in (states, positions))
    return Heard("", start, str(states.dtype).removeprefix("torch."), *as_bytes)
