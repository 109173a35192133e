import pytest

from actors.gateway.access import Keyring, configured_keys
from actors.gateway.caller import Caller
from actors.gateway.errors import ApiError
from actors.settings import ApiKey, StartupError


def test_with_one_key_or_none_the_header_names_the_tenant():
    headers = {"authorization": "bearer k", "x-tenant": "acme"}
    assert Keyring([]).identify(headers) == Caller("acme")
    assert Keyring([ApiKey(key="k")]).identify(headers).tenant == "acme"


def test_with_several_keys_the_key_decides_the_tenant_and_the_best_priority():
    keyring = Keyring([ApiKey(key="a", tenant="ops", best_priority=-9), ApiKey(key="b")])
    assert keyring.identify({"x-api-key": "a", "x-tenant": "other"}) == Caller(
        "ops", -9, cache_scope='["ops"]'
    )
    assert keyring.identify({"authorization": "Bearer b", "x-tenant": "ops"}) == Caller(
        "key-2", 0, cache_scope='["key-2"]'
    )


@pytest.mark.parametrize(
    "offered", ["", "Bearer", "Bearer ", "Bearer kk", "Basic k", "Bearer \xe9"]
)
def test_anything_but_a_key_is_refused(offered):
    with pytest.raises(ApiError) as caught:
        Keyring([ApiKey(key="k")]).identify({"authorization": offered})
    assert caught.value.status == 401


def test_a_key_comes_from_the_environment_and_a_missing_one_opens_nothing(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k\n")
    assert Keyring(configured_keys([])).identify({"x-api-key": "k"}).cache_scope
    with pytest.raises(StartupError, match="UNSET_KEY"):
        Keyring([ApiKey(env="UNSET_KEY")])


def test_a_long_tenant_is_refused():
    with pytest.raises(ApiError, match="X-Tenant"):
        Keyring([]).identify({"x-tenant": "t" * 129})


def test_either_header_may_hold_the_right_key():
    keyring = Keyring([ApiKey(key="k")])
    assert keyring.identify({"authorization": "Bearer stale", "x-api-key": "k"}).cache_scope
    assert keyring.identify({"authorization": "Bearer k", "x-api-key": "stale"}).cache_scope
