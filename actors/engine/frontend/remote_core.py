"""The client through which vLLM reaches the whole cluster, in place of a single engine."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

from vllm import SamplingParams
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.v1.engine import (
    EngineCoreEventType,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    FinishReason,
)

from actors.api.caller import CALLER
from actors.api.errors import ApiError
from actors.api.generations import Generation, OutputReader, SpeechInput, StreamOwner
from actors.engine import wire
from actors.engine.frontend import costs
from actors.engine.frontend.prefix_keys import prefix_keys

# What stands for a pooling request's parameters.
NO_SAMPLING = SamplingParams(max_tokens=1)
# A refused request takes the loop about a millisecond to end, and thousands can be refused at once.
FAILURES_PER_TURN = 4


@dataclass(frozen=True)
class _Failure:
    """Stands in for `RequestError`, of which vLLM's output processor calls only this method."""

    error: ApiError

    def to_exception(self) -> Exception:
        exception = GracefulHTTPError(self.error.message, self.error.status)
        # It is raised from a frame that holds it. That cycle would keep the whole request, prompt
        # included, until a full scan for garbage.
        asyncio.get_running_loop().call_later(1, exception.with_traceback, None)
        return exception


class RemoteCore:
    """The part of `EngineCoreClient` that `AsyncLLM` uses to generate."""

    engine_ranks_managed = (0,)
    resources = SimpleNamespace(engine_dead=False, stop_requested=False)

    def __init__(
        self, cluster: StreamOwner, divert: Callable[[EngineCoreOutputs], None] | None = None
    ) -> None:
        """`divert` removes from each step the outputs that another process waits for."""
        self._cluster = cluster
        self._divert = divert
        self.first_choice: Generation | None = None
        """Of the prompt that is being added. vLLM adds all its choices without yielding."""
        self.charged_bytes = 0
        """What the prompt that is being added has cost so far."""
        self.vocabulary = 0
        self.state_bytes = 0
        """The most that a hidden state takes."""
        self.tasks: tuple[str, ...] = ()
        # vLLM's output handler empties this on each turn of the event loop, so it stays short.
        self._outputs: asyncio.Queue[EngineCoreOutputs] = asyncio.Queue()
        # At most one for each open stream. Some leave on each turn of the loop.
        self._failures: deque[EngineCoreOutput] = deque()

    def accept(self, payload: bytes, reader: OutputReader) -> None:
        """Takes one step's outputs from a worker."""
        step = wire.decode_outputs(payload)
        # vLLM's latency metrics subtract one timestamp from another, and after a failover those
        # come from two workers' clocks. So each is moved to this gateway's clock.
        now_s = time.monotonic()
        skew_s, step.timestamp = now_s - step.timestamp, now_s
        wanted = []
        for output in step.outputs:
            error = None if output.error is None else api_error(output.error.to_exception())
            finished = output.finish_reason is not None
            if output.events or output.prefill_stats:
                self._retime_start(output, skew_s, reader)
            run_id, tokens, at_ms = output.request_id, output.new_token_ids, now_s * 1000
            if output.finish_reason == FinishReason.LENGTH and (
                job_id := reader.outgrow(run_id, tokens, at_ms)
            ):
                output.finish_reason = None
            else:
                job_id = reader.advance(run_id, tokens, finished, error, at_ms)
            if job_id is not None:
                output.request_id = job_id
                wanted.append(output)
        step.outputs = wanted
        self.put(step)

    def put(self, step: EngineCoreOutputs) -> None:
        if self._divert is not None:
            self._divert(step)
        self._outputs.put_nowait(step)

    def _retime_start(self, output: EngineCoreOutput, skew_s: float, reader: OutputReader) -> None:
        """Dates a request's QUEUED event from its arrival in the gateway. vLLM's queue times, in
        metrics, responses and spans, then include the wait for a replica."""
        events, stats = output.events or (), output.prefill_stats
        for event in events:
            event.timestamp += skew_s
        starts_ms = (e.timestamp * 1000 for e in events if e.type == EngineCoreEventType.SCHEDULED)
        arrived_ms = reader.prefill_began(
            output.request_id, next(starts_ms, None), stats.num_cached_tokens if stats else 0
        )
        for event in events:
            if event.type == EngineCoreEventType.QUEUED and arrived_ms is not None:
                event.timestamp = arrived_ms / 1000

    def fail(self, job_id: str, error: ApiError) -> None:
        ending = EngineCoreOutput(job_id, [], finish_reason=FinishReason.ERROR)
        ending.error = _Failure(error)
        if not self._failures:
            asyncio.get_running_loop().call_soon(self._put_failures)
        self._failures.append(ending)

    def _put_failures(self) -> None:
        count = min(len(self._failures), FAILURES_PER_TURN)
        endings = [self._failures.popleft() for _ in range(count)]
        if self._failures:
            asyncio.get_running_loop().call_soon(self._put_failures)
        self.put(EngineCoreOutputs(outputs=endings))

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        caller, params = CALLER.get(), request.sampling_params or NO_SAMPLING
        # Raising would leave the request in vLLM's output processor for ever.
        try:
            costs.refuse_wide_sampling(params)
            job = self.first_choice or self._first_choice(request)
            self.first_choice = self.first_choice or replace(job, billed_tokens=0)
            if size := costs.logprob_bytes(params, job.prompt_tokens, self.vocabulary):
                self._charge(size, "its logprobs")
            if params.seed is not None and not -(2**63) <= params.seed < 2**63:
                raise OverflowError("seed")
        except (GracefulHTTPError, VLLMValidationError) as error:
            caller.error = caller.error or api_error(error)
        except (OverflowError, TypeError, ValueError) as error:
            caller.error = caller.error or ApiError(400, f"A parameter is out of range: {error}")
        else:
            self._cluster.start(replace(job, id=request.request_id, seed=params.seed))
            return
        self.fail(request.request_id, caller.error)

    def _first_choice(self, request: EngineCoreRequest) -> Generation:
        """Relies on a prompt's choices differing only in their ids and seeds."""
        packed = wire.packed(request)
        encoded, tokens = wire.encode_request(packed), len(request.prompt_token_ids)
        self._charge(costs.prompt_bytes(encoded, tokens), "its prompt")
        media, prompts = request.mm_features or (), CALLER.get().prompts
        is_beam = request.external_req_id in prompts.beams
        prompts.beams.discard(request.external_req_id)
        return Generation(
            id=request.request_id,
            request=encoded,
            prompt_tokens=tokens,
            max_tokens=(request.sampling_params or NO_SAMPLING).max_tokens,
            encoder_tokens=sum(item.mm_position.get_num_embeds() for item in media),
            priority=request.priority,
            prefix_keys=prefix_keys(packed),
            prompt_id=request.external_req_id,
            adapter=request.lora_request.lora_int_id if request.lora_request else 0,
            billed_tokens=0 if is_beam else tokens,
            request_tokens=prompts.tokens,
            speech=self._speech_input(request) if CALLER.get().is_spoken else None,
        )

    def _speech_input(self, request: EngineCoreRequest) -> SpeechInput:
        prompt, params = list(request.prompt_token_ids), request.sampling_params
        seed = random.getrandbits(63) if params.seed is None else params.seed
        media_tokens = sum(item.mm_position.length for item in request.mm_features or ())
        held_bytes = costs.prompt_bytes(b"", len(prompt)) + self.state_bytes * media_tokens
        return SpeechInput(prompt, seed if params.temperature else None, held_bytes)

    def _charge(self, size: int, what: str) -> None:
        costs.charge(CALLER.get(), size, what)
        self.charged_bytes += size

    async def get_output_async(self) -> EngineCoreOutputs:
        return await self._outputs.get()

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        """vLLM calls this when a stop string has ended a request, which is no cancellation."""
        for job_id in request_ids:
            self._cluster.stop(job_id, cancelled=False)

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return self.tasks

    def shutdown(self, timeout: float | None = None) -> None:
        """Does nothing: Serve stops the workers, and other gateways may still be using them."""


def api_error(error: Exception) -> ApiError:
    info = create_error_response(error).error
    return ApiError(info.code, info.message, kind=info.type, param=info.param)
