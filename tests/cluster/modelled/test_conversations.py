import anthropic
import openai
import pytest

from cluster.planning.traces.collector import Served
from cluster.planning.traces.sessions import load_sessions
from tests.cluster.modelled.setup import KEYS
from tests.cluster.modelled.test_classes import logged

pytestmark = pytest.mark.engine


def chat(url, messages):
    headers = {"x-session-affinity": "my-secret-name"}
    with openai.OpenAI(
        base_url=f"{url}/v1", api_key=KEYS["bob"], default_headers=headers
    ) as client:
        answer = client.chat.completions.create(model="", messages=messages, max_tokens=3)
    return answer.id, answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens


def message(url, messages):
    """With no name, so that it is recognised by its prefix."""
    with anthropic.Anthropic(base_url=url, api_key=KEYS["bob"]) as client:
        model = client.get("/v1/models", cast_to=object)["data"][0]["id"]
        answer = client.messages.create(model=model, messages=messages, max_tokens=3)
    usage = answer.usage
    cached = usage.cache_read_input_tokens
    return answer.id, usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0), cached


@pytest.mark.parametrize("ask", [chat, message])
def test_a_session_stays_where_it_is_cached_and_its_log_can_be_replayed(ask, server, tmp_path):
    messages = [{"role": "user", "content": f"{ask.__name__} this file. " * 2000}]
    turns_before = server.cluster()["admission"]["turns"]
    answers = []
    for _ in range(4):
        answers.append(ask(server.url, messages))
        messages += [{"role": role, "content": "More. " * 100} for role in ("assistant", "user")]
    ids, prompts, cached = zip(*answers, strict=True)
    assert cached[0] < 100
    assert all(0 <= before - found < 32 for before, found in zip(prompts, cached[1:], strict=False))
    assert server.cluster()["admission"]["turns"] == turns_before + 3

    lines = [logged(server, id) for id in ids]
    ((session, _),) = {(line["session"], line["replica"]) for line in lines}
    text = server.request_log.read_text()
    assert "my-secret-name" not in text
    own = tmp_path / "own.jsonl"
    own.write_text("".join(line for line in text.splitlines(True) if session in line))
    (replayed,) = load_sessions([own], Served(10**6), 10**6).workload.sessions
    assert tuple(turn.prompt_tokens for turn in replayed.turns) == prompts
    shared = [turn.shared_tokens for turn in replayed.turns[1:]]
    assert all(0 <= before - same < 128 for before, same in zip(prompts, shared, strict=False))
