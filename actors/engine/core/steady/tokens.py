"""Takes back a step's simple outputs as `Scheduler.update_from_output` would.

It relies on a request's `_all_token_ids` and `_output_token_ids` being all that a new token is
appended to.
"""

from collections import defaultdict
from dataclasses import replace

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

OutputsByClient = dict[int, list[EngineCoreOutput]]


def take_tokens(
    scheduler: Scheduler, step: SchedulerOutput, result: ModelRunnerOutput
) -> tuple[OutputsByClient, SchedulerOutput]:
    """Handles each output of one token that has no drafts, logprobs or events, and ends nothing.

    Returns those outputs, and the rest of the step.
    """
    outputs: OutputsByClient = defaultdict(list)
    extras = result.prompt_logprobs_dict or result.prompt_token_id_logprobs_dict
    extras = extras or result.num_nans_in_logits or scheduler.return_sampling_mask
    if extras or scheduler.perf_metrics:
        return outputs, step

    rest = step.num_scheduled_tokens.copy()
    requests, longest = scheduler.requests, scheduler.max_model_len
    hashed_size, hash_lookahead = scheduler.hash_block_size, scheduler.num_hash_lookahead_tokens
    # A synchronous step has cached its blocks already, unless their hashes look ahead.
    caches_late = scheduler.scheduler_config.async_scheduling or hash_lookahead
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
        if request.num_output_placeholders:
            request.num_output_placeholders -= 1
            request.num_output_placeholder_steps -= 1
        if newly_hashed := (length - hash_lookahead) % hashed_size == 0:
            request.update_block_hashes()
        if caches_late and ((newly_hashed and hash_lookahead) or (length - 1) % hashed_size == 0):
            scheduler.kv_cache_manager.cache_blocks(request, length - 1)
        outputs[request.client_index].append(EngineCoreOutput(request_id, tokens))
    return outputs, replace(step, num_scheduled_tokens=rest)
