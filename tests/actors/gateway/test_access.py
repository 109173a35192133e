import json

import pytest

from actors.gateway.access import Keyring, check_body, configured_keys
from actors.gateway.caller import ApiError, Caller
from actors.settings import ApiKey, Limits, StartupError

LIMITS = Limits(body_bytes=1000, json_depth=3, prompts=4, n=5, open_requests=100)


def test_with_one_key_or_none_the_header_names_the_tenant():
    headers = {"authorization": "bearer k", "x-tenant": "acme"}
    assert (
        Keyring([]).identify(headers)
        == Keyring([ApiKey(key="k")]).identify(headers)
        == Caller("acme")
    )


def test_with_several_keys_the_key_decides_the_tenant_and_the_best_priority():
    keyring = Keyring([ApiKey(key="a", tenant="ops", best_priority=-9), ApiKey(key="b")])
    assert keyring.identify({"x-api-key": "a", "x-tenant": "other"}) == Caller("ops", -9)
    assert keyring.identify({"authorization": "Bearer b", "x-tenant": "ops"}) == Caller("key-2", 0)


@pytest.mark.parametrize(
    "offered", ["", "Bearer", "Bearer ", "Bearer kk", "Basic k", "Bearer \xe9"]
)
def test_anything_but_a_key_is_refused(offered):
    with pytest.raises(ApiError) as caught:
        Keyring([ApiKey(key="k")]).identify({"authorization": offered})
    assert caught.value.status == 401


def test_a_key_comes_from_the_environment_and_a_missing_one_opens_nothing(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k\n")
    assert Keyring(configured_keys([])).identify({"x-api-key": "k"}) == Caller()
    with pytest.raises(StartupError, match="UNSET_KEY"):
        Keyring([ApiKey(env="UNSET_KEY")])


def test_a_long_tenant_is_refused():
    with pytest.raises(ApiError, match="X-Tenant"):
        Keyring([]).identify({"x-tenant": "t" * 129})


@pytest.mark.parametrize(
    ("body", "streams"),
    [
        ({"prompt": [1, 2, 3, 4, 5, 6]}, 1),
        ({"prompt": [[1], [2]], "n": 5}, 10),
        ({"prompt": [], "n": None}, 1),
        ({"n": "many"}, 1),
        ({"n": "nan"}, 1),
    ],
)
def test_streams_are_counted(body, streams):
    assert check_body(json.dumps(body).encode(), LIMITS).streams == streams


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
        (b'{"modalities": ["text", "audio"]}', "Speech"),
    ],
)
def test_a_bad_body_is_a_400_that_says_why(body, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        check_body(body, LIMITS)
    assert caught.value.status == 400
