"""The same HTTP cases go to Paceline and to `vllm serve`."""

import json
import socket

import pytest

from tests.cluster.parity.conftest import KEY, NAME, ORIGIN

pytestmark = pytest.mark.engine

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"max_tokens": 4, "temperature": 0}
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Authorization": ""}
# These differ between any two responses.
VARYING_FIELDS = {"id", "item_id", "created", "created_at", "completed_at"}
VARYING_HEADERS = {"date", "content-length"}

SAME = {
    "models": ("GET", "/v1/models", {}),
    "models under the root path": ("GET", "/llm/v1/models", {}),
    "health": ("GET", "/llm/health", {"headers": {"Authorization": ""}}),
    "ping": ("GET", "/ping", {"headers": {"Authorization": ""}}),
    "ping by post": ("POST", "/ping", {}),
    "version": ("GET", "/version", {"headers": {"Authorization": ""}}),
    "preflight": ("OPTIONS", CHAT, {"headers": PREFLIGHT}),
    "preflight from elsewhere": ("OPTIONS", CHAT, {"headers": PREFLIGHT | {"Origin": "null"}}),
    "completion": ("POST", "/llm" + COMPLETE, {"json": {"prompt": ["a", "b"], **SHORT}}),
    "chat by an alias": ("POST", CHAT, {"json": {"model": "alias", "messages": HELLO, **SHORT}}),
    "chat stream": ("POST", CHAT, {"json": {"messages": HELLO, "stream": True, "max_tokens": 1}}),
    "seeded choices": ("POST", COMPLETE, {"json": {"prompt": "a", "n": 3, "seed": 7}}),
    "responses": ("POST", "/v1/responses", {"json": {"input": "a", "max_output_tokens": 3}}),
    "messages": ("POST", "/v1/messages", {"json": {"model": NAME, "messages": HELLO, **SHORT}}),
    "tokenize": ("POST", "/tokenize", {"json": {"prompt": "Hello there"}}),
    "detokenize": ("POST", "/detokenize", {"json": {"tokens": [100, 200]}}),
    "unknown model": ("POST", CHAT, {"json": {"model": "other", "messages": HELLO}}),
    "missing field": ("POST", CHAT, {"json": {}}),
    "too long": ("POST", COMPLETE, {"json": {"prompt": [5] * 40_000}}),
    "a variable's limit": ("POST", COMPLETE, {"json": {"prompt": "a", "stop": ["x", "y", "z"]}}),
    # These go through the helper process.
    "prompt logprobs": (
        *("POST", "/llm" + COMPLETE),
        {"json": {"prompt": list(range(1000, 3000)), "prompt_logprobs": 20, **SHORT}},
    ),
    "many choices": (
        *("POST", COMPLETE),
        {"json": {"prompt": ["a", "b", "c"], "n": 128, "seed": 1, "max_tokens": 2}},
    ),
    "a long text": ("POST", "/tokenize", {"json": {"prompt": "extraordinarily " * 70_000}}),
}
# The gateway answers these itself, in its own words, and in a form that Anthropic's client reads.
SAME_BUT_FOR_THE_BODY = {
    "wrong key": ("POST", CHAT, {"json": {}, "headers": {"Authorization": "Bearer no"}}),
    "wrong key under the root path": ("GET", "/llm/v1/models", {"headers": {"Authorization": ""}}),
    "no such route": ("GET", "/v1/nothing", {}),
    "wrong method": ("GET", CHAT, {}),
    "not JSON": ("POST", CHAT, {"content": "{", "headers": {"Content-Type": "application/json"}}),
}


def steady(value):
    if isinstance(value, dict):
        return {k: steady(v) for k, v in value.items() if k not in VARYING_FIELDS}
    return list(map(steady, value)) if isinstance(value, list) else value


def answers(both, method, path, options):
    options = options | {"headers": {"X-Request-Id": "mine"} | options.get("headers", {})}
    for side in both:
        response = side.client.request(method, path, **options)
        headers = {k: v for k, v in response.headers.items() if k not in VARYING_HEADERS}
        lines = [line.removeprefix("data: ") for line in response.text.split("\n\n")]
        body = [steady(json.loads(x)) if x[:1] == "{" else x for x in lines if x[:1] != ":"]
        yield response.status_code, headers, body


@pytest.mark.parametrize("case", SAME)
def test_status_headers_and_body_are_vllm_s(both, case):
    ours, theirs = answers(both, *SAME[case])
    assert ours[:2] == theirs[:2]
    assert ours[2] == theirs[2]


@pytest.mark.parametrize("case", SAME_BUT_FOR_THE_BODY)
def test_the_gateway_s_own_errors_have_vllm_s_status_and_headers(both, case):
    ours, theirs = answers(both, *SAME_BUT_FOR_THE_BODY[case])
    assert ours[0] == theirs[0]
    # vLLM checks keys outside its CORS middleware, so a browser cannot read its 401.
    assert ours[1].items() >= theirs[1].items()
    assert (ours[1]["access-control-allow-origin"], ours[1]["x-stamp"]) == (ORIGIN, "seen")
    assert ours[2][0]["error"]["code"] == ours[0]


def test_one_model_is_found_by_its_name(ours):
    assert ours.client.get(f"/llm/v1/models/{NAME}").json()["id"] == NAME
    assert ours.client.get("/v1/models/other").status_code == 404
    assert ours.client.get("/v1/models/alias", headers={"Authorization": ""}).status_code == 401


def test_a_body_survives_java_s_offer_of_http_2(ours):
    body = json.dumps({"prompt": "a", **SHORT})
    request = (
        f"POST {COMPLETE} HTTP/1.1\r\nHost: x\r\nConnection: Upgrade, HTTP2-Settings\r\n"
        f"Upgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\nx-api-key: {KEY}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    plain = socket.create_connection(("127.0.0.1", ours.client.base_url.port))
    with ours.tls.wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        connection.sendall(request.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_too_many_headers_are_refused(ours):
    assert (
        ours.client.get("/health", headers={f"x-{n}": "1" for n in range(300)}).status_code == 431
    )
