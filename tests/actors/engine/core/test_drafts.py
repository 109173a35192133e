"""Speculative decoding under the pacer, with vLLM's real scheduler."""

import random
import socket

import pytest
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from actors.common.messages import Abort, EngineReady, Output, Run
from actors.engine import wire
from actors.engine.core.drafts import DraftLimit
from actors.engine.core.loop import EngineLoop
from actors.engine.core.startup import StartedEngine
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.options import Speculation
from benchmarks.harness.modelled_tokens import answer
from tests.actors.engine.harness import finish, prompt

pytestmark = pytest.mark.engine
both_schedulers = pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])


def drafting_engine(**options):
    return ModelledEngine(speculation=Speculation(draft_tokens=5), **options)


def add_streams(engine, names, max_tokens=2000):
    """Returns once they all decode, and their drafts have settled."""
    for name in names:
        engine.add(str(name), prompt(name, 20), max_tokens)
    while not all(request.num_output_tokens for request in engine.scheduler.requests.values()):
        engine.step()
    for _ in range(4):
        engine.step()


def draft_length(step):
    return step.verified_drafts / step.shape.decodes


@both_schedulers
def test_drafts_shorten_to_keep_the_gap_as_streams_join_and_return_when_they_leave(asynchronous):
    engine = drafting_engine(asynchronous=asynchronous, gap_ms=20)
    steps, lengths = engine.record_device_steps(), []
    for names in range(4), range(4, 120):
        add_streams(engine, names)
        lengths.append(draft_length(steps[-1]))
    engine.core.abort_requests([str(name) for name in range(4, 120)])
    add_streams(engine, ())
    assert lengths[0] == draft_length(steps[-1]) == 5
    assert 0 < lengths[1] < 5
    assert max(step.elapsed_ms for step in steps) <= 20


@both_schedulers
def test_drafts_make_way_for_a_backlog_and_no_step_overruns(asynchronous):
    engine = drafting_engine(asynchronous=asynchronous, gap_ms=30)
    add_streams(engine, range(80))
    steps = engine.record_device_steps()
    for name in "abcd":
        engine.add(name, prompt(name, 8000), 1)
    while any(name in engine.scheduler.requests for name in "abcd"):
        engine.step()
    add_streams(engine, ())
    lengths = [draft_length(step) for step in steps]
    assert lengths[0] == lengths[-1] == 5
    assert min(lengths) <= 1
    assert max(step.elapsed_ms for step in steps) <= 30


def test_the_step_time_model_is_told_how_many_drafts_each_step_verified():
    engine, shapes = drafting_engine(asynchronous=False), []
    engine.scheduler.clock._observe = lambda shape, _: shapes.append(shape)
    steps = engine.record_device_steps()
    add_streams(engine, range(3), max_tokens=40)
    finish(engine)
    assert [shape.draft_tokens for shape in shapes] == [step.verified_drafts for step in steps]
    assert max(shape.draft_tokens for shape in shapes) == 15


def test_the_user_s_schedule_is_an_upper_limit_and_gives_the_lengths_to_choose_from():
    engine = drafting_engine(gap_ms=20)
    scheduler = engine.scheduler
    scheduler.dynamic_sd_lookup = [0] + [4] * 2 + [2] * 2 + [4] * scheduler.max_num_running_reqs
    scheduler._drafts = DraftLimit.of(scheduler, scheduler.pacer)
    steps, lengths = engine.record_device_steps(), []
    for names in range(2), range(2, 4), *(range(n, n + 12) for n in range(4, 160, 12)):
        add_streams(engine, names)
        lengths.append(draft_length(steps[-1]))
    assert lengths[:3] == [4, 2, 4]
    assert {1, 2} <= set(lengths[3:]) <= {0, 1, 2, 4}


class Replica(EngineLoop):
    """An engine's real loop, which keeps the outputs that it would send to its worker."""

    def __init__(self, engine, worker):
        ready = EngineReady(0, "modelled", engine.scheduler.max_model_len, "modelled", None, [])
        super().__init__(StartedEngine(engine.core, engine.scheduler, ready), worker)
        self.outputs = []

    def _send(self, messages):
        for message in messages:
            if isinstance(message, Output):
                self.outputs += wire.decode_outputs(message.payload).outputs


@both_schedulers
@pytest.mark.parametrize("layout", ["full", "mamba"])
def test_a_stream_that_fails_over_among_drafts_loses_and_repeats_no_token(asynchronous, layout):
    chance, text = random.Random(0), prompt(0, 760)
    params = SamplingParams(max_tokens=150, temperature=0)
    request = EngineCoreRequest("", text, None, params, None, 0.0, None, None, None)
    delivered, bursts, finished, moves = [], set(), False, 0
    with socket.socket(socket.AF_UNIX) as unused:
        options = {"asynchronous": asynchronous, "layout": layout, "kv_tokens": 40_000}
        replicas = [Replica(drafting_engine(**options), unused) for _ in range(2)]
        while not finished:
            replica, name = replicas[moves % 2], f"try-{moves}"
            replica.receive(Run(name, wire.encode_request(request), delivered=tuple(delivered)))
            for _ in range(8):
                replica.turn()
                if not replica.busy():
                    break
            # The worker is lost, and its last outputs with it.
            for output in [o for o in replica.outputs if o.request_id == name][
                : chance.randint(1, 5)
            ]:
                delivered += output.new_token_ids
                bursts.add(len(output.new_token_ids))
                finished = output.finished
            replica.receive(Abort(name))
            moves += 1
    assert delivered == answer(text, 150)
    assert moves > 10 and max(bursts) == 6
