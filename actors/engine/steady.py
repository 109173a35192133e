"""Steady decode: builds a step that only adds a token to each running request.

It gives what `Scheduler.schedule` would give and leaves the same state behind, so it relies on that
method throughout. `test_steady.py` compares the two after every step.
"""

import enum

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request


class Fallback(enum.Enum):
    """Why a step was built in full."""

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
        self._never = _standing_obstacle(scheduler) if enabled else Fallback.OFF
        self._is_async = bool(scheduler.scheduler_config.async_scheduling)

    def schedule(self, prefilling: bool) -> SchedulerOutput | Fallback:
        """The step, or the reason why not. In that case nothing has changed."""
        scheduler = self._scheduler
        if self._never is not None:
            return self._never
        if scheduler.pause_state != PauseState.UNPAUSED:
            return Fallback.PAUSED
        if prefilling:
            return Fallback.PREFILL

        batch = self._batch()
        block_size = scheduler.block_size
        computed = [request.num_computed_tokens for request in batch]
        free_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        if free_blocks < len(batch) and free_blocks < sum(n % block_size == 0 for n in computed):
            return Fallback.NO_FREE_BLOCKS

        scheduler.current_step += 1
        output = self._output(batch, computed)
        self._advance(batch, output)
        return output

    def _batch(self) -> list[Request]:
        """The decodes, less those whose last token is already on its way."""
        scheduler = self._scheduler
        batch: list[Request] = scheduler.running
        if scheduler._inflight_prefills:  # Started, but given nothing in this step.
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

    def _output(self, batch: list[Request], computed: list[int]) -> SchedulerOutput:
        scheduler = self._scheduler
        ids = [request.request_id for request in batch]
        tokens = dict.fromkeys(ids, 1)
        cached = CachedRequestData(
            req_ids=ids,
            new_token_ids=[],
            new_block_ids=self._allocate(batch),
            num_computed_tokens=computed,
            # A decode has computed all its tokens but the newest, counting any still in flight.
            num_output_tokens=[r.num_computed_tokens + 1 - r.num_prompt_tokens for r in batch],
        )
        media = scheduler.encoder_cache_manager
        holds_media = bool(scheduler._pending_encoder_input_ids)
        return SchedulerOutput(
            scheduled_new_reqs=[],
            scheduled_cached_reqs=cached,
            num_scheduled_tokens=tokens,
            total_num_scheduled_tokens=len(ids),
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

    def _allocate(self, batch: list[Request]) -> list[tuple[list[int], ...] | None]:
        """Visits the cache only for requests that begin a block or have just filled one."""
        cache = self._scheduler.kv_cache_manager
        (manager,) = cache.coordinator.single_type_managers
        block_size = manager.block_size
        new_block_ids: list[tuple[list[int], ...] | None] = [None] * len(batch)
        for index, request in enumerate(batch):
            length = request.num_computed_tokens + 1
            if length % block_size == 1 % block_size:
                blocks = manager.allocate_new_blocks(request.request_id, length, length)
                new_block_ids[index] = ([block.block_id for block in blocks],)
            known = length - request.num_output_placeholders
            if known % block_size == 0:
                cache.cache_blocks(request, known)
        return new_block_ids

    def _advance(self, batch: list[Request], output: SchedulerOutput) -> None:
        """What `_update_after_schedule` does, for requests known to be past their prompts."""
        scheduler, is_async = self._scheduler, self._is_async
        for request in batch:
            request.num_computed_tokens += 1
            request.num_in_flight_tokens += 1
            if request.mm_features:
                scheduler._free_encoder_inputs(request)
            if request.structured_output_request is not None:
                output.has_structured_output_requests = True
                output.pending_structured_output_tokens |= request.num_output_placeholders > 0
            if is_async:
                request.num_output_placeholders += 1
                request.num_output_placeholder_steps += 1
        scheduler.finished_req_ids = set()
        scheduler.reset_preempted_req_ids = set()


def _standing_obstacle(scheduler: Scheduler) -> Fallback | None:
    """What rules the path out for as long as this engine runs."""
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
