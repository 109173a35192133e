import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.options import Speculation
from benchmarks.harness.modelled_tokens import answer
from cluster.planning.profiles import H100
from scheduler.step_time import StepShape
from tests.actors.engine.harness import finish, prompt

pytestmark = pytest.mark.engine
both_schedulers = pytest.mark.parametrize("asynchronous", [False, True])


def bursts_of(engine, length):
    """Runs one stream to its end, and returns how many tokens each of its outputs had."""
    engine.add("a", prompt(0, 50), length)
    bursts = []
    while engine.busy:
        bursts += [output.new_token_ids for output in engine.step()]
    assert [token for burst in bursts for token in burst] == answer(prompt(0, 50), length)
    return [len(burst) for burst in bursts]


@both_schedulers
@pytest.mark.parametrize("acceptance", [0, 0.7, 1])
def test_a_step_yields_as_many_tokens_as_the_acceptance_rate_implies(asynchronous, acceptance):
    speculation = Speculation(acceptance=acceptance)
    engine = ModelledEngine(speculation=speculation, asynchronous=asynchronous, paced=False)
    bursts = bursts_of(engine, 2000)[1:-1]
    expected = 1 + acceptance + acceptance**2 + acceptance**3
    assert sum(bursts) / len(bursts) == pytest.approx(expected, rel=0.05)


@both_schedulers
@pytest.mark.parametrize("drafts", [0, 1, 2, 3])
def test_the_scheduler_sets_how_many_tokens_are_drafted_and_each_costs_time(asynchronous, drafts):
    speculation = Speculation(acceptance=1)
    engine = ModelledEngine(speculation=speculation, asynchronous=asynchronous, paced=False)
    engine.scheduler.dynamic_sd_lookup = [0, drafts]
    steps = engine.record_device_steps()
    assert set(bursts_of(engine, 100)[1:-1]) == {1 + drafts}

    context = 50 + 4 * (1 + drafts)
    assert (steps[5].shape, steps[5].verified_drafts) == (StepShape(0, 1, context), drafts)
    verify_ms = H100.step_time.step_ms(StepShape(0, 1 + drafts, context))
    further_ms = max(drafts - 1, 0) * H100.step_time.step_ms(StepShape(0, 1, context))
    assert steps[5].elapsed_ms == pytest.approx(1.05 * verify_ms + 0.05 * further_ms)


def test_a_chunk_whose_drafts_nobody_could_use_pays_for_one_pass_of_the_drafter():
    engine = ModelledEngine(speculation=Speculation(), paced=False)
    steps = engine.record_device_steps()
    engine.add("a", prompt(0, 20_000), 5)
    finish(engine)
    assert steps[0].elapsed_ms == pytest.approx(1.05 * H100.step_time.step_ms(steps[0].shape))


def test_the_scheduler_takes_the_drafter_for_eagle():
    scheduler = ModelledEngine(speculation=Speculation(), paced=False).scheduler
    assert (scheduler.num_spec_tokens, scheduler.num_lookahead_tokens) == (3, 3)
    assert (scheduler.num_prefill_lookahead, scheduler.num_hash_lookahead_tokens) == (1, 1)


def test_vllm_still_refuses_a_real_drafter_without_a_gpu():
    with pytest.raises(ValueError, match="does not yet support: speculative decoding"):
        ModelledEngine("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}')


@both_schedulers
def test_drafts_do_not_change_an_answer_that_follows_a_grammar(asynchronous):
    def run(speculation):
        engine = ModelledEngine(speculation=speculation, asynchronous=asynchronous)
        steps = engine.record_device_steps()
        for name in "ab":
            grammar = StructuredOutputsParams(regex="[a-z ]+")
            grammar._backend = "xgrammar"
            params = SamplingParams(max_tokens=60, temperature=0, structured_outputs=grammar)
            engine.core.add_request(engine.request(name, prompt(name, 20), params))
        for request in engine.scheduler.requests.values():
            request.structured_output_request._grammar.result()
        return finish(engine), len(steps)

    (plain, plain_steps), (drafted, drafted_steps) = run(None), run(Speculation())
    assert plain == drafted
    assert plain["a"] != answer(prompt("a", 20), 60)
    assert drafted_steps < plain_steps
