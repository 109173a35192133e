import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.api.errors import ApiError
from actors.config.settings import Limits
from actors.gateway.asked import check_body
from actors.gateway.bodies import Body

LIMITS = Limits(body_bytes=1000, json_depth=3, prompts=4, n=5, open_requests=100, json_items=20)


def check(data, limits=LIMITS):
    (body := Body(limits)).add(data)
    return check_body(body)


@pytest.mark.parametrize(
    ("body", "streams"),
    [
        ({"prompt": [1, 2, 3, 4, 5, 6]}, 1),
        ({"prompt": [[1], [2]], "n": 5}, 10),
        ({"prompt": [], "n": None}, 1),
        ({"messages": [{"role": "user"}] * 2}, 1),
        ({"messages": [[], [], []]}, 3),
        ({"texts": ["a", "b"]}, 2),
        ({"inputs": [{}, {}]}, 2),
        ({"questions": [{}, {}, {}]}, 3),
        ({"questions": {"a": {}, "b": {}}}, 2),
        ({"n": "many"}, 1),
        ({"n": "nan"}, 1),
    ],
)
def test_streams_are_counted(body, streams):
    assert check(json.dumps(body).encode()).streams == streams


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"a": [[[]]]}', "json_depth"),
        (b'{"n": 6.0}', r"\(n\)"),
        (b'{"n": "inf"}', r"\(n\)"),
        (b'{"n": 1' + b"0" * 400 + b"}", r"\(n\)|JSON"),
        (b'{"prompt": "\xff"}', "JSON"),
        (b'{"prompt": "\\ud800"}', "JSON"),
        (b"[]", "object"),
        (b'{"a": [%b[]]}' % (b"[]," * 20), "json_items"),
        (b'{"n": "\\u0036"}', r"\(n\)"),
        (b'{"n": " 0006 "}', r"\(n\)"),
    ],
)
def test_a_bad_body_is_a_400_that_says_why(body, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        check(body)
    assert caught.value.status == 400


def count(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count, value.values()))
    return 1 + sum(map(count, value)) if isinstance(value, list) else isinstance(value, str)


AWKWARD = st.text('"\\[]{},é', max_size=6)
DOCUMENTS = st.recursive(
    AWKWARD | st.integers(), lambda s: st.lists(s) | st.dictionaries(AWKWARD, s)
)


@settings(derandomize=True, deadline=None)
@given(DOCUMENTS, st.integers(1, 9))
def test_items_are_counted_exactly_wherever_the_pieces_are_cut(document, size):
    data, body = json.dumps(document).encode(), Body(Limits())
    for start in range(0, len(data), size):
        body.add(data[start : start + size])
    assert body.items == count(document)


def chat(messages, **fields):
    return {"messages": [{"role": "user", "content": "Read this file. " * 60}] * messages, **fields}


PARAMETERS = {f"p{n}": {"type": "string", "description": "What it is."} for n in range(10)}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": PARAMETERS}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 5_000_000}}


@pytest.mark.parametrize(
    ("body", "heavy"),
    [
        (chat(500, tools=[TOOL] * 100, stream=True), False),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, False),
        ({"prompt": [1234] * 100_000}, False),
        (chat(1, logprobs=True, top_logprobs=20, max_tokens=30_000, stream=True), False),
        (chat(1, logprobs=True, top_logprobs=20, max_tokens=30_000), True),
        ({"prompt": [1234] * 16_000, "prompt_logprobs": 20}, True),
        ({"prompt": [1234] * 16_000, "echo": True, "logprobs": 5}, True),
        ({"prompt": ["a"] * 16, "n": 128}, True),
        ({"prompt": "a word " * 200_000}, True),
        ({"messages": [{"role": "user", "content": "a"}] * 20_000}, True),
    ],
)
def test_only_an_unusual_request_is_heavy(body, heavy):
    assert check(json.dumps(body).encode(), Limits()).heavy == heavy
