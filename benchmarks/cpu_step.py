"""A whole engine step on the CPU, against the model's bare matrix products at the same batch.

The baseline is whichever is faster of `F.linear` and the packed product that the engine itself
uses, so a better product cannot hide overhead elsewhere.
"""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoConfig
from vllm import EngineArgs, SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from actors.engine.cpu.layers import Product, packed_product
from benchmarks.harness.results import Case, Results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 256
CHUNK_TOKENS = 256
DECODE_BATCHES = (1, 8, 32)
DECODE_ROUNDS = 40
PREFILL_ROUNDS = 10


class Engine:
    """vLLM's engine core, with its own scheduler, stepped by hand."""

    def __init__(self, dtype: str) -> None:
        config = EngineArgs(
            model=MODEL, dtype=dtype, max_num_batched_tokens=CHUNK_TOKENS, max_num_seqs=64
        ).create_engine_config()
        if config.device_config.device_type != "cpu":
            raise RuntimeError("cpu-step measures the CPU platform. Run it where there is no GPU.")
        self.dtype = config.model_config.dtype
        self._vocabulary = config.model_config.get_vocab_size()
        self._core = EngineCore(config, Executor.get_class(config), False)
        self._random = np.random.default_rng(0)
        self._ids = map(str, count())

    def add(self, prompt_tokens: int, max_tokens: int) -> str:
        request = EngineCoreRequest(
            request_id=next(self._ids),
            prompt_token_ids=self._random.integers(self._vocabulary, size=prompt_tokens).tolist(),
            mm_features=None,
            sampling_params=SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True),
            pooling_params=None,
            arrival_time=time.time(),
            lora_request=None,
            cache_salt=None,
            data_parallel_rank=None,
        )
        self._core.add_request(*self._core.preprocess_add_request(request))
        return request.request_id

    def abort(self, request_ids: list[str]) -> None:
        self._core.abort_requests(request_ids)

    def step(self) -> int:
        """Run one step, and return how many requests got a token."""
        outputs, executed = self._core.step_fn()
        self._core.post_step(executed)
        return sum(len(client.outputs) for client in outputs.values())

    def close(self) -> None:
        self._core.shutdown()


class BareProducts:
    """Random weights in the shapes of the model's, fused as vLLM fuses them."""

    def __init__(self, dtype: torch.dtype, packed: bool) -> None:
        model = AutoConfig.from_pretrained(MODEL)
        hidden, inner = model.hidden_size, model.intermediate_size
        qkv = (model.num_attention_heads + 2 * model.num_key_value_heads) * model.head_dim
        layer = [(qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]
        self._dtype = dtype
        self._products: list[tuple[Product, torch.Tensor]] = []
        for shape in [*layer * model.num_hidden_layers, (model.vocab_size, hidden)]:
            weight = torch.randn(shape).to(dtype)
            product = packed_product(weight) if packed else None
            self._products.append((product or functional.linear, weight))

    def step(self, tokens: int, sampled: int) -> Callable[[], None]:
        """Every layer's products for `tokens` rows, and the head's for `sampled` rows."""
        widths = [weight.shape[1] for _, weight in self._products]
        inputs = {width: torch.randn(tokens, width).to(self._dtype) for width in widths}
        rows = [*(inputs[width] for width in widths[:-1]), inputs[widths[-1]][:sampled]]
        calls = [
            partial(product, x, weight, None)
            for (product, weight), x in zip(self._products, rows, strict=True)
        ]

        @torch.inference_mode()
        def multiply() -> None:
            for call in calls:
                call()

        return multiply


def elapsed_ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


def medians_ms(
    rounds: int, contenders: list[Callable[[], object]], before_round: Callable[[], None]
) -> list[float]:
    """Time the contenders in turn, so that a change in the machine's load touches them all."""
    times = []
    for _ in range(rounds):
        before_round()
        times.append([elapsed_ms(contender) for contender in contenders])
    return [statistics.median(column) for column in zip(*times, strict=True)]


def decode_ms(engine: Engine, baselines: list[BareProducts], batch: int) -> list[float]:
    requests = [engine.add(CONTEXT_TOKENS, max_tokens=1000) for _ in range(batch)]
    while engine.step() < batch:
        pass
    steps = [baseline.step(batch, batch) for baseline in baselines]
    times = medians_ms(DECODE_ROUNDS, [engine.step, *steps], lambda: None)
    engine.abort(requests)
    return times


def prefill_ms(engine: Engine, baselines: list[BareProducts]) -> list[float]:
    """The second and last chunk of a prompt, which has the first as its context."""

    def run_first_chunk() -> None:
        engine.add(CONTEXT_TOKENS + CHUNK_TOKENS, max_tokens=1)
        engine.step()

    steps = [baseline.step(CHUNK_TOKENS, 1) for baseline in baselines]
    return medians_ms(PREFILL_ROUNDS, [engine.step, *steps], run_first_chunk)


def run() -> Results:
    engine = Engine(os.environ.get("PACELINE_DTYPE", "auto"))
    baselines = [BareProducts(engine.dtype, packed) for packed in (True, False)]
    times = {f"decode-{batch}": decode_ms(engine, baselines, batch) for batch in DECODE_BATCHES}
    times["prefill"] = prefill_ms(engine, baselines)
    engine.close()
    cases = {
        name: Case(ours, min(bare), "ms a step", "measured", higher_is_better=False)
        for name, (ours, *bare) in times.items()
    }
    plain = ", ".join(f"{name} {bare / ours:.2f}" for name, (ours, _, bare) in times.items())
    notes = [
        f"{MODEL} in {engine.dtype} on {torch.get_num_threads()} threads, with at least "
        f"{CONTEXT_TOKENS} tokens of context; the prefill step is {CHUNK_TOKENS} tokens.",
        f"Ratios against F.linear alone: {plain}.",
    ]
    return Results(cases, notes)
