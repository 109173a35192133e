"""Each Qwen model on the CPU platform against transformers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pytest
from vllm import LLM, EngineArgs, RequestOutput, SamplingParams
from vllm.v1.worker.cpu.rope import RopeState

from actors.engine import mrope
from tests import qwen

pytestmark = pytest.mark.engine

LAYOUTS = {"token-major": True, "axis-major": False}
# What tests/actors/engine/test_media.py does not run.
ENGINES = [
    ("qwen3-vl", "axis-major"),
    ("qwen3-vl-moe", "token-major"),
    ("qwen2.5-vl", "token-major"),
    ("qwen3-omni", "axis-major"),
]
CHUNK_TOKENS = 32
ANSWER = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)


@dataclass
class Served:
    llm: LLM
    reference: qwen.Reference | None = None
    kinds: tuple[str, ...] = ()
    results: Sequence[RequestOutput] = ()

    @property
    def core(self):
        return self.llm.llm_engine.engine_core.engine_core

    @property
    def state(self):
        return self.core.model_executor.driver_worker.worker.model_runner.model_state.rope_state

    def error(self, *chats: qwen.Messages) -> float:
        """Run the chats as one batch, and return the worst distance from transformers."""
        errors = []
        self.results = self.llm.chat(list(chats), ANSWER)
        for messages, result in zip(chats, self.results, strict=True):
            answer = result.outputs[0]
            logprobs = [
                t[i].logprob for t, i in zip(answer.logprobs, answer.token_ids, strict=True)
            ]
            errors.append(self.reference.error(messages, answer.token_ids, logprobs))
        return max(errors)


@contextmanager
def serving(checkpoint: Path, token_major: bool, **options) -> Iterator[LLM]:
    create_config = EngineArgs.create_engine_config

    def create_and_configure(*args, **kwargs):
        config = create_config(*args, **kwargs)
        mrope.configure(config, token_major)
        return config

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        patch.setattr(EngineArgs, "create_engine_config", create_and_configure)
        if token_major:
            patch.setattr(
                RopeState, "__init__", lambda *_, **__: pytest.fail("vLLM made its table")
            )
        llm = LLM(
            str(checkpoint),
            dtype="float32",
            max_num_batched_tokens=CHUNK_TOKENS,
            max_num_seqs=8,
            kv_cache_memory_bytes=2**24,
            **options,
        )
    yield llm
    llm.llm_engine.engine_core.shutdown()


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory) -> Callable[[str], Path]:
    return cache(partial(qwen.build, folder=tmp_path_factory.mktemp("qwen")))


@pytest.fixture(scope="module", params=ENGINES, ids="-".join)
def served(request, checkpoints) -> Iterator[Served]:
    name, layout = request.param
    with serving(checkpoints(name), LAYOUTS[layout]) as llm:
        yield Served(llm, qwen.Reference(checkpoints(name)), qwen.MODELS[name])


def test_each_kind_of_media_matches_across_chunk_edges_and_after_a_prefix_hit(served):
    for kind in served.kinds:
        media = qwen.MEDIA[kind]()
        assert served.error(qwen.chat(media)) < qwen.TOLERANCE, kind
        assert served.results[0].num_cached_tokens == 0
        assert served.error(qwen.chat(media, question="And now?")) < qwen.TOLERANCE, kind
        assert served.results[0].num_cached_tokens >= CHUNK_TOKENS


def test_a_batch_mixed_with_text_matches_after_a_preemption(served, monkeypatch):
    scheduler = served.core.scheduler
    step, preempted = served.core.step_fn, []

    def step_and_preempt_once():
        if not preempted and any(request.num_output_tokens == 3 for request in scheduler.running):
            preempted.extend(scheduler.running)
            assert scheduler.reset_prefix_cache(reset_running_requests=True)
        return step()

    monkeypatch.setattr(served.core, "step_fn", step_and_preempt_once)
    everything = [qwen.MEDIA[kind](seed=1) for kind in served.kinds]
    chats = qwen.chat(*everything), qwen.chat(), qwen.chat(qwen.image(2), qwen.image(3, width=64))
    assert served.error(*chats) < qwen.TOLERANCE
    assert any(request.mm_features and request.num_preemptions for request in preempted)


def test_the_check_fails_when_two_axes_are_swapped(served, monkeypatch):
    positions = served.state.get_positions
    monkeypatch.setattr(served.state, "get_positions", lambda count: positions(count)[[0, 2, 1]])
    assert served.error(qwen.chat(qwen.image(seed=4))) > 10 * qwen.TOLERANCE


def test_pruned_video_has_the_same_logprobs_in_both_layouts_and_leaves_no_run(checkpoints):
    answers = []
    for token_major in False, True:
        with serving(checkpoints("qwen3-vl"), token_major, video_pruning_rate=0.4) as llm:
            served = Served(llm)
            empty = served.state.nbytes if token_major else None
            answers.append(llm.chat(qwen.chat(qwen.video()), ANSWER)[0].outputs[0].logprobs)
            if token_major:
                served.core.step_fn()  # The runner hears of a finished request one step later.
                assert served.state.nbytes == empty
    assert answers[0] == answers[1]
