"""Builds a step of decodes as `Scheduler.schedule` would. It relies on these private names:

- `_inflight_prefills` is empty unless a running request is in mid-prefill.
- `_free_encoder_inputs` releases the media that a request has passed, and may be called each step.
- `_pending_encoder_input_ids` is empty when `_get_encoder_input_updates` has nothing to report.
- `_encoder_cache_epoch`, `_get_new_block_ids_to_zero` and `_kv_transfer_req_ids` go into each step.
- `_drafts_unused` and `_free_cow_retained_blocks` are called as `schedule` calls them.
"""

from dataclasses import replace
from typing import NamedTuple

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import CachedRequestData, KVConnectorBlockState, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from actors.engine.core.offloading import offloader_of
from actors.engine.core.steady.blocks import NO_LEEWAY, BlockIds, BlockVisits
from actors.engine.core.steady.fallback import Fallback, permanent_fallback
from actors.engine.core.steady.tokens import OutputsByClient, take_tokens


class _Batch(NamedTuple):
    """The decoding requests, except those whose final token is sure to be in flight."""

    requests: list[Request]
    tokens: list[int]
    """One for each request, and as many of its drafts as the model's length has room for."""
    starts: list[int]
    generated: list[int]
    """Each request's output tokens, with those in flight."""
    visitors: list[int]
    """The indices of the requests that need the KV cache in this step."""


class SteadyDecode:
    """Stands in for one scheduler's methods. Every check comes before any change of state."""

    def __init__(self, scheduler: Scheduler, enabled: bool) -> None:
        self._scheduler = scheduler
        self._permanent_fallback = permanent_fallback(scheduler) if enabled else Fallback.OFF
        self._is_async = bool(scheduler.scheduler_config.async_scheduling)
        self._blocks = BlockVisits(scheduler)
        self._offloader = offloader_of(scheduler)

    def schedule(self, prefilling: bool) -> SchedulerOutput | Fallback:
        """Returns the step, or the reason for falling back, in which case nothing has changed."""
        scheduler = self._scheduler
        if self._permanent_fallback is not None:
            return self._permanent_fallback
        if scheduler.pause_state != PauseState.UNPAUSED:
            return Fallback.PAUSED
        if prefilling:
            return Fallback.PREFILL

        batch = requests, tokens, _, _, visitors = self._batch()
        if not self._fits_token_budget(tokens):
            return Fallback.SPECULATIVE
        if not self._blocks.have_room(requests, tokens, visitors):
            return Fallback.NO_FREE_BLOCKS

        scheduler.current_step += 1
        scheduler.kv_cache_manager.new_step_starts()
        new_blocks: list[BlockIds | None] = [None] * len(requests)
        for index in visitors:
            new_blocks[index] = self._blocks.visit(requests[index], tokens[index])
        step = self._describe(batch, new_blocks)
        if scheduler.num_spec_tokens:
            self._add_drafts(step, requests, tokens)
        self._add_transfers(step, requests, visitors)
        self._advance(step, requests, tokens)
        return step

    def take_tokens(
        self, step: SchedulerOutput, result: ModelRunnerOutput
    ) -> tuple[OutputsByClient, SchedulerOutput]:
        """Returns the simple outputs, and the rest of the step for `update_from_output`."""
        if self._permanent_fallback is not None:
            return {}, step
        return take_tokens(self._scheduler, step, result)

    def forget(self, request: Request) -> None:
        """Must be called when a request ends or is preempted."""
        self._blocks.forget(request)

    def _batch(self) -> _Batch:
        """Reads the running requests, in one pass because that is most of a step's cost."""
        scheduler, leeway_of = self._scheduler, self._blocks.leeway.get
        batch = requests, tokens, starts, generated, visitors = _Batch([], [], [], [], [])
        last_end = scheduler.max_model_len - 1
        for request in scheduler.running:
            start = request.num_computed_tokens
            outputs = start + 1 - request.num_prompt_tokens
            # Drafts in flight may be rejected, but each step in flight gives one token.
            unsure = request.num_output_placeholders - request.num_output_placeholder_steps
            if request.is_prefill_chunk or outputs - unsure >= request.max_tokens:
                continue
            end = start + 1 + len(request.spec_token_ids)
            if end > last_end:
                if start >= last_end:
                    continue
                end = last_end
            slots, next_edge = leeway_of(request, NO_LEEWAY)
            if end > slots or start + 1 - request.num_in_flight_tokens >= next_edge:
                visitors.append(len(requests))
            requests.append(request)
            tokens.append(end - start)
            starts.append(start)
            generated.append(outputs)
        return batch

    def _fits_token_budget(self, tokens: list[int]) -> bool:
        """Without drafts any batch fits, because the budget is at least `max_num_seqs`."""
        scheduler = self._scheduler
        if (drafter := scheduler.vllm_config.speculative_config) is None:
            return True
        drafter_slots = len(tokens) * drafter.max_num_new_slots_for_drafting
        room = scheduler.scheduler_config.max_num_batched_tokens - drafter_slots
        return bool(sum(tokens) <= min(room, scheduler.max_num_scheduled_tokens))

    def _describe(self, batch: _Batch, new_blocks: list[BlockIds | None]) -> SchedulerOutput:
        scheduler = self._scheduler
        requests, tokens, starts, generated, _ = batch
        ids = [request.request_id for request in requests]
        scheduled = dict(zip(ids, tokens, strict=True))
        media = scheduler.encoder_cache_manager
        holds_media = bool(scheduler._pending_encoder_input_ids)
        return SchedulerOutput(
            scheduled_new_reqs=[],
            scheduled_cached_reqs=CachedRequestData(ids, [], new_blocks, starts, generated),
            num_scheduled_tokens=scheduled,
            total_num_scheduled_tokens=sum(tokens),
            scheduled_spec_decode_tokens={},
            scheduled_encoder_inputs={},
            preempted_req_ids=scheduler.reset_preempted_req_ids,
            finished_req_ids=scheduler.finished_req_ids,
            free_encoder_mm_hashes=media.get_freed_mm_hashes(),
            encoder_cache_events=media.take_events() or None,
            encoder_cache_epoch=scheduler._encoder_cache_epoch,
            encoder_input_updates=(
                scheduler._get_encoder_input_updates(scheduled, [], {}) if holds_media else {}
            ),
            new_block_ids_to_zero=scheduler._get_new_block_ids_to_zero(),
            has_pending_kv_transfers=bool(scheduler._kv_transfer_req_ids),
        )

    def _add_drafts(self, step: SchedulerOutput, batch: list[Request], tokens: list[int]) -> None:
        """Adds the drafts that this step verifies, and how many it should make for the next."""
        scheduler = self._scheduler
        lookup = scheduler.dynamic_sd_lookup
        wanted = lookup[len(batch)] if lookup is not None and batch else scheduler.num_spec_tokens
        step.num_spec_tokens_to_schedule = wanted
        step.skip_drafts = scheduler.can_skip_drafts and all(
            scheduler._drafts_unused(request, request.num_computed_tokens, count)
            for request, count in zip(batch, tokens, strict=True)
        )
        # Under async scheduling only the device knows the next drafts, so -1 stands for each.
        next_drafts = [-1] * wanted if self._is_async else []
        verified = step.scheduled_spec_decode_tokens
        for request, count in zip(batch, tokens, strict=True):
            if count > 1:
                drafts = request.spec_token_ids
                verified[request.request_id] = (
                    drafts if len(drafts) < count else drafts[: count - 1]
                )
            request.spec_token_ids = next_drafts

    def _add_transfers(
        self, step: SchedulerOutput, batch: list[Request], visitors: list[int]
    ) -> None:
        """Adds the copies of KV blocks: within the device, and to the offloading tier."""
        scheduler = self._scheduler
        cache = scheduler.kv_cache_manager
        mamba_states = cache.take_boundary_state_offloads()
        copies, copied_blocks = cache.take_kv_cache_block_copies()
        if copies:
            step.kv_cache_block_copies = copies
            scheduler._free_cow_retained_blocks(copied_blocks, scheduler.sched_step_seq + 1)
        if self._offloader is None:
            return

        # The connector has work only for a request at a block's edge, so it is shown only those.
        shown = _part_of(step, visitors)
        holders = {*shown.num_scheduled_tokens, *(mamba_states.keys() & scheduler.requests.keys())}
        shown.kv_connector_block_state = KVConnectorBlockState(
            holders, cache.get_block_ids, mamba_states
        )
        step.kv_connector_metadata = scheduler.connector.build_connector_meta(shown)
        for index in visitors:
            if self._offloader.has_blocks_to_store(batch[index]):
                self._blocks.forget(batch[index])  # The tier was full. It tries again each step.

    def _advance(self, step: SchedulerOutput, batch: list[Request], tokens: list[int]) -> None:
        """Counts the step as in flight, as `_update_after_schedule` does."""
        scheduler, is_async = self._scheduler, self._is_async
        if scheduler.defer_block_free and batch:
            scheduler.sched_step_seq += 1
            for request in batch:
                request.last_sched_seq = scheduler.sched_step_seq
        for request, count in zip(batch, tokens, strict=True):
            if request.structured_output_request is not None:
                step.has_structured_output_requests = True
                step.pending_structured_output_tokens |= request.num_output_placeholders > 0
                step.has_structured_output_spec_decode |= is_async and count > 1
            request.num_computed_tokens += count
            request.num_in_flight_tokens += count
            if request.mm_features:
                scheduler._free_encoder_inputs(request)
            if is_async:
                request.num_output_placeholders += count
                request.num_output_placeholder_steps += 1
        if scheduler._inflight_prefills:  # Half-done prompts go last, as in a full step.
            scheduler.running.sort(key=lambda request: request.is_prefill_chunk)
        scheduler.finished_req_ids = set()
        scheduler.reset_preempted_req_ids = set()


def _part_of(step: SchedulerOutput, indices: list[int]) -> SchedulerOutput:
    """The step as it would be with only the requests at `indices`."""
    whole = step.scheduled_cached_reqs
    part = CachedRequestData(
        req_ids=[whole.req_ids[index] for index in indices],
        new_token_ids=[],
        new_block_ids=[whole.new_block_ids[index] for index in indices],
        num_computed_tokens=[whole.num_computed_tokens[index] for index in indices],
        num_output_tokens=[whole.num_output_tokens[index] for index in indices],
    )
    tokens = {name: step.num_scheduled_tokens[name] for name in part.req_ids}
    return replace(step, scheduled_cached_reqs=part, num_scheduled_tokens=tokens)
