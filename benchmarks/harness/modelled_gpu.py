"""A stand-in for a GPU, under vLLM's real scheduler. For tests and benchmarks only.

Each step burns a stated host time, and then takes as long as an 8B model's would on the device.
Steps queue on the device as kernels do, so async scheduling overlaps them with the host. A token
depends on all the tokens before it, so any that is lost, repeated or misplaced changes the rest.

`benchmarks.harness.servers.modelled_flags` gives the flags that select it.
"""

import os
import random
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.metrics.stats import SchedulerIterationDetails
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from benchmarks.harness.modelled_tokens import FIRST_WORD, WORDS, digest_of, extended
from scheduler.step_time import StepShape, StepTime, attention_pairs


@dataclass(frozen=True)
class Options:
    """The `modelled_gpu` entry of `--additional-config`."""

    step_time: list[float]
    kv_tokens: int
    host_ms: float = 0.5
    noise: float = 0.0
    """The standard deviation of a step's time, as a share of it."""
    instant: bool = False
    """Counts the device's time in `Worker.elapsed_ms` without waiting for it."""
    fatal_token: int | None = None
    """A prompt that begins with this token kills the process."""
    hanging_token: int | None = None
    """A prompt that begins with this token never finishes its step."""


@dataclass(slots=True)
class _Sequence:
    digest: int
    tokens: int
    prompt_tokens: int


class _Step(AsyncModelRunnerOutput):
    def __init__(self, output: ModelRunnerOutput, ends_s: float) -> None:
        self._output = output
        self._ends_s = ends_s

    def get_output(self) -> ModelRunnerOutput:
        if (left_s := self._ends_s - time.monotonic()) > 0:
            time.sleep(left_s)
        return self._output

    def get_kv_connector_output(self) -> None:
        return None


class Worker(WorkerBase):
    def init_device(self) -> None:
        self._options = Options(**self.vllm_config.additional_config["modelled_gpu"])
        self._step_time = StepTime(*self._options.step_time)
        self._spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=1,
            head_size=1,
            dtype=torch.float16,
        )
        self._sequences: dict[str, _Sequence] = {}
        self._busy_until_s = 0.0
        self.elapsed_ms = 0.0
        self.instant = self._options.instant
        self._timed_steps = 0
        self._records: list[SchedulerIterationDetails] = []

    def load_model(self, **_: Any) -> None:
        """There are no weights."""

    def initialize_from_config(self, _config: Any) -> None:
        """There is no cache to allocate."""

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return {"layer": FullAttentionManager.layer_config(self._spec)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        # One block more, for the null block that vLLM sets aside.
        return (self._options.kv_tokens // self._spec.block_size + 1) * self._spec.page_size_bytes

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        started_s = time.perf_counter()
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._sequences.pop(request_id, None)
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self._step = step
        self._step_ms = self._step_time.step_ms(self._take(step))
        self._step_ms *= random.gauss(1, self._options.noise)
        while time.perf_counter() - started_s < self._options.host_ms / 1000:
            pass
        return None

    def sample_tokens(self, grammar: GrammarOutput | None) -> _Step:
        masks = {}
        if grammar is not None:
            ids = grammar.structured_output_request_ids
            masks = dict(zip(ids, grammar.grammar_bitmask, strict=False))
        ids = list(self._step.num_scheduled_tokens)
        tokens = [[self._sample(i, masks.get(i))] if i in self._sampling else [] for i in ids]
        output = ModelRunnerOutput(req_ids=ids, sampled_token_ids=tokens)

        # As from a real GPU, a step's timing comes with the next step's output.
        output.iteration_records, self._records = self._records, []
        if self._step.iteration_details is not None:
            self._records = [
                SchedulerIterationDetails(self._timed_steps, 0, 0, 0, 0, self._step_ms)
            ]
            self._timed_steps += 1
        self.elapsed_ms += self._step_ms
        if not self.instant:
            self._busy_until_s = max(self._busy_until_s, time.monotonic()) + self._step_ms / 1000
        return _Step(output, self._busy_until_s)

    def _take(self, step: SchedulerOutput) -> StepShape:
        cached = step.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            tokens = request.prefill_token_ids
            if tokens[0] == self._options.fatal_token:
                os._exit(70)
            if tokens[0] == self._options.hanging_token:
                time.sleep(3600)
            digest = digest_of(tokens, request.sampling_params.seed or 0)
            self._sequences[request.req_id] = _Sequence(digest, len(tokens), len(tokens))
            starts[request.req_id] = request.num_computed_tokens

        self._sampling = set()
        prefill_tokens, decodes, context_tokens, pairs = 0, 0, 0, 0.0
        for request_id, count in step.num_scheduled_tokens.items():
            sequence, start = self._sequences[request_id], starts[request_id]
            assert start + count <= sequence.tokens, "scheduled past the end of a sequence"
            if start + count == sequence.tokens:
                self._sampling.add(request_id)
            if start >= sequence.prompt_tokens:
                decodes += 1
                context_tokens += start
            else:
                prefill_tokens += count
                pairs += attention_pairs(start, count)
        return StepShape(prefill_tokens, decodes, context_tokens, pairs)

    def _sample(self, request_id: str, mask: Any) -> int:
        sequence = self._sequences[request_id]
        token = FIRST_WORD + sequence.digest % WORDS
        if mask is not None:
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
            token = int(allowed[sequence.digest % len(allowed)])
        sequence.digest = extended(sequence.digest, token, sequence.tokens)
        sequence.tokens += 1
        return token


class Executor(UniProcExecutor):
    def _init_executor(self) -> None:
        self.vllm_config.parallel_config.worker_cls = f"{__name__}.Worker"
        super()._init_executor()
