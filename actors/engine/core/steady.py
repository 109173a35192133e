"""Steady decode: builds a step that only adds a token to each running request.

It gives what `Scheduler.schedule` and `update_from_output` would give, and leaves the same state
behind. `test_steady.py` compares the two after every step. It relies on these private names:

- `_inflight_prefills` is empty unless a running request is in mid-prefill.
- `_free_encoder_inputs` releases the media that a request has passed, and may be called each step.
- `_pending_encoder_input_ids` is empty when `_get_encoder_input_updates` has nothing to report.
- `_encoder_cache_epoch` and `_get_new_block_ids_to_zero` go into every step unchanged.
- A request's `_all_token_ids` and `_output_token_ids` are all that a new token is appended to.
"""

import enum
from collections import defaultdict
from dataclasses import replace

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus


class Fallback(enum.Enum):
    """Why a step was left to vLLM's own `schedule`."""

    OFF = "off"
    PREFILL = "prefill"
    NO_FREE_BLOCKS = "no_free_blocks"
    PAUSED = "paused"
    SPECULATIVE = "speculative"
    CONNECTOR = "connector"
    HYBRID_CACHE = "hybrid_cache"
    PIPELINE_PARALLEL = "pipeline_parallel"


class SteadyDecode:
    def __init__(self, scheduler: Scheduler, enabled: bool) -> None:
        self._scheduler = scheduler
        self._permanent_fallback = _permanent_fallback(scheduler) if enabled else Fallback.OFF
        self._is_async = bool(scheduler.scheduler_config.async_scheduling)

    def schedule(self, prefilling: bool) -> SchedulerOutput | Fallback:
        """Returns the step, or the reason for falling back, in which case nothing has changed."""
        scheduler = self._scheduler
        if self._permanent_fallback is not None:
            return self._permanent_fallback
        if scheduler.pause_state != PauseState.UNPAUSED:
            return Fallback.PAUSED
        if prefilling:
            return Fallback.PREFILL

        batch = self._batch()
        free_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        if free_blocks < len(batch):
            crossing = sum(r.num_computed_tokens % scheduler.block_size == 0 for r in batch)
            if free_blocks < crossing:
                return Fallback.NO_FREE_BLOCKS
        return self._advance(batch)

    def _batch(self) -> list[Request]:
        """The decoding requests, except those whose final token is in a step still in flight."""
        scheduler = self._scheduler
        batch: list[Request] = scheduler.running
        if scheduler._inflight_prefills:  # These prompts have no chunk in this step.
            batch = [request for request in batch if not request.is_prefill_chunk]
        if not self._is_async:
            return batch
        longest = scheduler.max_model_len
        return [
            request
            for request in batch
            if (length := request.num_computed_tokens + 1) < longest
            and length < request.num_prompt_tokens + request.max_tokens
        ]

    def _advance(self, batch: list[Request]) -> SchedulerOutput:
        """Schedules one token each. It visits the KV cache only to start or to cache a block."""
        scheduler, is_async = self._scheduler, self._is_async
        cache = scheduler.kv_cache_manager
        (manager,) = cache.coordinator.single_type_managers
        block_size = manager.block_size
        ids: list[str] = []
        computed, generated, structured, with_media = [], [], [], []
        new_block_ids: list[tuple[list[int], ...] | None] = [None] * len(batch)
        for request in batch:
            start, in_flight = request.num_computed_tokens, request.num_output_placeholders
            length = start + 1
            if start % block_size == 0:
                (block,) = manager.allocate_new_blocks(request.request_id, length, length)
                new_block_ids[len(ids)] = ([block.block_id],)
            if (length - in_flight) % block_size == 0:
                cache.cache_blocks(request, length - in_flight)
            ids.append(request.request_id)
            computed.append(start)
            generated.append(length - request.num_prompt_tokens)
            if request.structured_output_request is not None:
                structured.append(in_flight)
            if request.mm_features:
                with_media.append(request)
            request.num_computed_tokens = length
            request.num_in_flight_tokens += 1
            if is_async:
                request.num_output_placeholders = in_flight + 1
                request.num_output_placeholder_steps += 1

        output = self._output(CachedRequestData(ids, [], new_block_ids, computed, generated))
        output.has_structured_output_requests = bool(structured)
        output.pending_structured_output_tokens = any(structured)
        for request in with_media:
            scheduler._free_encoder_inputs(request)
        scheduler.current_step += 1
        scheduler.finished_req_ids = set()
        scheduler.reset_preempted_req_ids = set()
        return output

    def _output(self, decodes: CachedRequestData) -> SchedulerOutput:
        scheduler = self._scheduler
        tokens = dict.fromkeys(decodes.req_ids, 1)
        media = scheduler.encoder_cache_manager
        holds_media = bool(scheduler._pending_encoder_input_ids)
        return SchedulerOutput(
            scheduled_new_reqs=[],
            scheduled_cached_reqs=decodes,
            num_scheduled_tokens=tokens,
            total_num_scheduled_tokens=len(tokens),
            scheduled_spec_decode_tokens={},
            scheduled_encoder_inputs={},
            preempted_req_ids=scheduler.reset_preempted_req_ids,
            finished_req_ids=scheduler.finished_req_ids,
            free_encoder_mm_hashes=media.get_freed_mm_hashes(),
            encoder_cache_events=media.take_events() or None,
            encoder_cache_epoch=scheduler._encoder_cache_epoch,
            encoder_input_updates=(
                scheduler._get_encoder_input_updates(tokens, [], {}) if holds_media else {}
            ),
            new_block_ids_to_zero=scheduler._get_new_block_ids_to_zero(),
        )

    def take_tokens(
        self, step: SchedulerOutput, result: ModelRunnerOutput
    ) -> tuple[dict[int, list[EngineCoreOutput]], SchedulerOutput]:
        """Handles the simple outputs: one token, with no logprobs or events, that ends nothing.

        Returns those outputs by client, and the rest of the step for `update_from_output`.
        """
        scheduler = self._scheduler
        outputs: dict[int, list[EngineCoreOutput]] = defaultdict(list)
        extras = result.prompt_logprobs_dict or result.prompt_token_id_logprobs_dict
        extras = extras or result.num_nans_in_logits or scheduler.return_sampling_mask
        if self._permanent_fallback is not None or extras or scheduler.perf_metrics:
            return outputs, step

        rest = step.num_scheduled_tokens.copy()
        requests, longest = scheduler.requests, scheduler.max_model_len
        block_size = scheduler.block_size
        for request_id, tokens in zip(result.req_ids, result.sampled_token_ids, strict=False):
            request = requests.get(request_id)
            if request is None or len(tokens) != 1 or rest[request_id] != 1:
                continue
            (token,), params, history = tokens, request.sampling_params, request._all_token_ids
            length = len(history) + 1
            if (
                # A request that has just started or been preempted has an event to report.
                request.events
                or request.status is not RequestStatus.RUNNING
                or request.num_stale_output_tokens
                or request.structured_output_request is not None
                or request.trace_headers
                or params.num_logprobs is not None
                or params.repetition_detection is not None
                or token == params.eos_token_id
                or token in params.stop_token_ids_set
                or length >= longest
                or length >= request.num_prompt_tokens + request.max_tokens
            ):
                continue
            del rest[request_id]
            request.num_in_flight_tokens -= 1
            if request.mm_features:
                scheduler._free_encoder_inputs(request)
            history.append(token)
            request._output_token_ids.append(token)
            if length % block_size == 0:
                request.update_block_hashes()
            if request.num_output_placeholders:
                request.num_output_placeholders -= 1
                request.num_output_placeholder_steps -= 1
                if (length - 1) % block_size == 0:
                    scheduler.kv_cache_manager.cache_blocks(request, length - 1)
            outputs[request.client_index].append(EngineCoreOutput(request_id, tokens))
        return outputs, replace(step, num_scheduled_tokens=rest)


def _permanent_fallback(scheduler: Scheduler) -> Fallback | None:
    """The feature of this engine, if any, that rules out steady decode for every step."""
    if scheduler.num_spec_tokens or scheduler.vllm_config.speculative_config is not None:
        return Fallback.SPECULATIVE
    if scheduler.connector or scheduler.ec_connector or scheduler.aux_output_connector:
        return Fallback.CONNECTOR
    if scheduler.use_pp:
        return Fallback.PIPELINE_PARALLEL
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    plain = [type(manager) for manager in managers] == [FullAttentionManager]
    if not plain or not managers[0].block_size == scheduler.block_size == scheduler.hash_block_size:
        return Fallback.HYBRID_CACHE
    return None
