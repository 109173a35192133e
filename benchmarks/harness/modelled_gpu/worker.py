"""The vLLM worker and executor that put the modelled GPU under a real engine."""

import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from vllm.v1.core.sched.output import (
    GrammarOutput,
    IterationDetails,
    NewRequestData,
    SchedulerOutput,
)
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.stats import SchedulerIterationDetails
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    DraftTokenIds,
    KVConnectorOutput,
    ModelRunnerOutput,
)
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from benchmarks.harness.modelled_gpu import kv_cache, logprobs, speculation
from benchmarks.harness.modelled_gpu.costs import StepCost
from benchmarks.harness.modelled_gpu.offloading import ModelledOffloading
from benchmarks.harness.modelled_gpu.options import LAYOUTS, ModelledOptions
from benchmarks.harness.modelled_gpu.sequences import Bitmasks, DeviceSequence
from benchmarks.harness.modelled_gpu.timeline import Timeline
from scheduler.step_time import StepShape, attention_pairs


@dataclass(frozen=True)
class DeviceStep:
    """What the device did in one step, and how long that took with its noise."""

    chunks: dict[str, int]
    """Prefill tokens, by request."""
    shape: StepShape
    verified_drafts: int
    elapsed_ms: float


class _PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, output: ModelRunnerOutput, timeline: Timeline, ends_s: float) -> None:
        self._output = output
        self._timeline = timeline
        self._ends_s = ends_s

    def get_output(self) -> ModelRunnerOutput:
        self._timeline.wait_until(self._ends_s)
        return self._output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._output.kv_connector_output


class ModelledWorker(WorkerBase):
    def init_device(self) -> None:
        options = ModelledOptions(**self.vllm_config.additional_config["modelled_gpu"])
        self._options = options
        self._layout = LAYOUTS[options.layout]
        kv_cache.set_block_sizes(self.vllm_config, self._layout)
        if options.speculation is not None:
            speculation.enable(self.vllm_config, options.speculation)
        self._vocabulary = self.model_config.get_vocab_size()
        self._noise = random.Random(options.seed)
        self._sequences: dict[str, DeviceSequence] = {}
        self._drafted: dict[str, list[int]] = {}
        self.cost = StepCost(options.curve, options.speculation)
        self.timeline = Timeline(options.instant)
        self.elapsed_ms = 0.0
        """The device's own clock: its steps so far, and any idle time that a caller adds."""
        self.log: list[DeviceStep] | None = None
        """Each step is appended to this, once a caller has set it."""
        self.together: Callable[[DeviceStep | None], DeviceStep] | None = None
        """For one of several ranks: waits for the others' parts, and gives the whole step."""

    def load_model(self, **_: Any) -> None:
        """There are no weights."""

    def initialize_from_config(self, cache: KVCacheConfig) -> None:
        """There is no cache to allocate, but its blocks may be offloaded."""
        offloads = self.vllm_config.kv_transfer_config is not None
        self._offloading = ModelledOffloading(self.vllm_config, cache) if offloads else None

    def get_kv_connector_handshake_metadata(self) -> None:
        """The offloading connector has no peers."""

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return kv_cache.layer_configs(self.vllm_config, self._layout)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        return kv_cache.memory_bytes(self.vllm_config, self._options.kv_tokens)

    def update_max_model_len(self, _tokens: int) -> None:
        """vLLM calls this after `--max-model-len auto`. Nothing here is sized by that length."""

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        started_s = time.perf_counter()
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._sequences.pop(request_id, None)
        self._transfers = self._offloading.transfer(step) if self._offloading else None
        if not step.total_num_scheduled_tokens:
            return ModelRunnerOutput.with_kv_conn_output_only(self._transfers)
        for request in step.scheduled_new_reqs:
            self._add(request)
        self._scheduled, self._step = step, self._timed(self._compute(step))
        while time.perf_counter() - started_s < self._options.host_ms / 1000:
            pass
        return None

    def sample_tokens(self, grammar: GrammarOutput | None) -> _PendingOutput:
        output = self._sample(self._masks_by_request(grammar))
        if self._options.speculation is not None:
            self._draft(output, self._options.speculation.acceptance)
        self._count(self._step)
        output.iteration_records = self.timeline.take_records()
        ends_s = self.timeline.submit(self._step.elapsed_ms, self._scheduled.iteration_details)
        return _PendingOutput(output, self.timeline, ends_s)

    def execute_dummy_batch(self) -> list[SchedulerIterationDetails]:
        self._count(step := self._timed(None))
        records = self.timeline.take_records()
        self.timeline.wait_until(self.timeline.submit(step.elapsed_ms, IterationDetails()))
        return records

    def take_draft_token_ids(self) -> DraftTokenIds:
        # Copies, because the scheduler trims these lists in place.
        return DraftTokenIds(list(self._drafted), [list(d) for d in self._drafted.values()])

    def _timed(self, own: DeviceStep | None) -> DeviceStep:
        """Ranks have one seed, and so the same noise."""
        step = self.together(own) if self.together else own
        assert step is not None
        return replace(step, elapsed_ms=step.elapsed_ms * self._noise.gauss(1, self._options.noise))

    def _count(self, step: DeviceStep) -> None:
        if self.log is not None:
            self.log.append(step)
        self.elapsed_ms += step.elapsed_ms

    def _add(self, request: NewRequestData) -> None:
        if request.prefill_token_ids[0] == self._options.fatal_token:
            os._exit(70)
        if request.prefill_token_ids[0] == self._options.hanging_token:
            time.sleep(3600)
        self._sequences[request.req_id] = DeviceSequence(request)

    def _compute(self, step: SchedulerOutput) -> DeviceStep:
        """The forward pass: advances each sequence, and works out how long that takes."""
        cached, drafts = step.scheduled_cached_reqs, step.scheduled_spec_decode_tokens
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        chunks: dict[str, int] = {}
        decodes, context_tokens, pairs = 0, 0, 0.0
        for request_id, scheduled in step.num_scheduled_tokens.items():
            sequence = self._sequences[request_id]
            start, tokens = sequence.computed_tokens, scheduled - len(drafts.get(request_id, ()))
            sequence.compute(starts.get(request_id, start), tokens)
            if start >= sequence.prefill_tokens:
                decodes += 1
                context_tokens += start
            else:
                chunks[request_id] = tokens
                pairs += attention_pairs(start, tokens)
        shape = StepShape(sum(chunks.values()), decodes, context_tokens, pairs)
        verified = sum(map(len, drafts.values()))
        step_ms = self.cost.step_ms(shape, verified, _drafts_wanted(step))
        return DeviceStep(chunks, shape, verified, step_ms)

    def _masks_by_request(self, grammar: GrammarOutput | None) -> dict[str, Bitmasks]:
        if grammar is None:
            return {}
        rows = 1 + self.vllm_config.num_speculative_tokens
        return {
            request_id: grammar.grammar_bitmask[index * rows : (index + 1) * rows]
            for index, request_id in enumerate(grammar.structured_output_request_ids)
        }

    def _sample(self, masks: dict[str, Bitmasks]) -> ModelRunnerOutput:
        ids = list(self._scheduled.num_scheduled_tokens)
        drafts = self._scheduled.scheduled_spec_decode_tokens
        sequences = [self._sequences[request_id] for request_id in ids]
        output = ModelRunnerOutput(req_ids=ids, kv_connector_output=self._transfers)
        for request_id, sequence in zip(ids, sequences, strict=True):
            tokens = []
            if sequence.computed_tokens == sequence.tokens:
                tokens = sequence.sample(drafts.get(request_id, ()), masks.get(request_id))
                ends_prefill = request_id in self._step.chunks
                if ends_prefill and (rows := logprobs.of_prompt(sequence, self._vocabulary)):
                    output.prompt_logprobs_dict[request_id] = rows
            output.sampled_token_ids.append(tokens)
        output.logprobs = logprobs.of_sampled(sequences, output.sampled_token_ids, self._vocabulary)
        return output

    def _draft(self, output: ModelRunnerOutput, acceptance: float) -> None:
        self._drafted = {}
        for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            if tokens:
                sequence = self._sequences[request_id]
                sequence.draft(_drafts_wanted(self._scheduled), acceptance)
                self._drafted[request_id] = sequence.drafts


def _drafts_wanted(step: SchedulerOutput) -> int:
    """How many tokens to draft for each request in this step, for the next step to verify."""
    return 0 if step.skip_drafts else step.num_spec_tokens_to_schedule


class ModelledExecutor(UniProcExecutor):
    def _init_executor(self) -> None:
        self.vllm_config.parallel_config.worker_cls = f"{__name__}.{ModelledWorker.__name__}"
        super()._init_executor()
