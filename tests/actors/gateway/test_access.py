import pytest

from actors.api.caller import Caller
from actors.api.errors import ApiError
from actors.config.settings import ApiKey, StartupError
from actors.gateway.access import KEY_VARIABLES, Keyring, configured_keys


def caller(keyring, key, tenant=""):
    return keyring.identify({"x-api-key": key, "x-tenant": tenant})


def test_with_one_key_or_none_the_header_names_the_tenant():
    headers = {"authorization": "bearer k", "x-tenant": "acme"}
    assert Keyring([]).identify(headers) == Caller("acme", cache_scope="")
    only = Keyring([ApiKey(key="k")])
    assert (only.identify(headers).tenant, caller(only, "k").tenant) == ("acme", "")
    assert len({caller(only, "k", tenant).cache_scope for tenant in ("", "a", "b")} - {""}) == 3


def test_with_several_keys_the_key_decides_the_tenant_and_the_best_priority():
    keyring = Keyring([ApiKey(key="a", tenant="ops", best_priority=-9), ApiKey(key="b", name="b")])
    callers = caller(keyring, "a", "other"), caller(keyring, "b", "ops")
    assert [(c.tenant, c.best_priority) for c in callers] == [("ops", -9), ("key-b", 0)]


def test_a_listed_key_keeps_its_tenant_and_its_scope_whatever_other_keys_there_are():
    keys = [ApiKey(key=secret) for secret in ("a", "b", "s3cret")]
    callers = [caller(Keyring(keys[n:], follows_list=True), "s3cret", "a") for n in range(3)]
    ((tenant, _),) = {(c.tenant, c.cache_scope) for c in callers}
    assert len(set(Keyring(keys).tenants)) == 3 and tenant in Keyring(keys).tenants
    assert "s3cret" not in tenant


SCOPED = [
    ApiKey(key="search", tenant="search"),
    ApiKey(key="search-2", tenant="search"),
    ApiKey(key="ads", tenant="ads", cache_scope="company"),
    ApiKey(key="news", tenant="news", cache_scope="company"),
    ApiKey(key="plain"),
    ApiKey(key="ops", name="ops", admin=True),
]


def test_keys_share_caches_by_their_scope_which_is_their_tenant_by_default():
    def sharing(keyring):
        scopes = [caller(keyring, key.reveal()).cache_scope for key in SCOPED]
        return [scopes.index(scope) for scope in scopes]

    assert sharing(Keyring(SCOPED)) == [0, 0, 2, 2, 4, 5]
    assert sharing(Keyring(SCOPED, cache_scope="all")) == [0] * 6


def test_no_header_reaches_another_key_s_caches():
    keyring = Keyring(SCOPED)
    others = [caller(keyring, key.reveal()) for key in SCOPED[:-1]]
    for claim in ("company", *(c.tenant for c in others), *(c.cache_scope for c in others)):
        assert caller(keyring, "plain", claim) == caller(keyring, "plain")
        named = caller(keyring, "ops", claim)
        assert named.tenant == claim
        assert named.cache_scope not in {"", *(c.cache_scope for c in others)}


@pytest.mark.parametrize(
    ("keys", "offered", "visible"),
    [
        ([], "", None),
        (SCOPED, "", ()),
        (SCOPED, "wrong", ()),
        (SCOPED, "ads", ["ads"]),
        (SCOPED, "ops", None),
        (SCOPED, "prometheus", None),
        (SCOPED[:1], "search", None),
        (SCOPED[:1], "", ()),
        ([ApiKey(key="k", tenant="t", admin=False)], "k", ["t"]),
    ],
)
def test_a_tenant_is_visible_to_its_own_keys_and_to_admins(keys, offered, visible):
    keyring = Keyring(keys, metrics_key="prometheus")
    assert keyring.visible_tenants({"x-api-key": offered, "x-tenant": "search"}) == visible


@pytest.mark.parametrize(
    "offered", ["", "Bearer", "Bearer ", "Bearer kk", "Basic k", "Bearer \xe9", "Bearer metrics"]
)
def test_anything_but_a_key_is_refused(offered):
    with pytest.raises(ApiError) as caught:
        Keyring([ApiKey(key="k")], metrics_key="metrics").identify({"authorization": offered})
    assert caught.value.status == 401


def test_a_key_comes_from_the_environment_and_a_missing_one_opens_nothing(monkeypatch):
    monkeypatch.setenv("PACELINE_API_KEY", "")
    monkeypatch.setenv("VLLM_API_KEY", "k\n")
    keyring = Keyring(configured_keys([]))
    assert keyring.locked and caller(keyring, "k").tenant == ""
    with pytest.raises(StartupError, match="UNSET_KEY"):
        Keyring([ApiKey(env="UNSET_KEY")])


@pytest.mark.parametrize("variable", KEY_VARIABLES)
def test_a_variable_that_is_set_but_empty_opens_nothing(monkeypatch, variable):
    monkeypatch.setenv(variable, "")
    with pytest.raises(StartupError, match=variable):
        Keyring(configured_keys([]))


def test_one_key_from_two_sources_stops_a_start(monkeypatch):
    monkeypatch.setenv("SAME", "k")
    with pytest.raises(StartupError, match="listed twice"):
        Keyring([ApiKey(key="k"), ApiKey(env="SAME")])


def test_a_long_tenant_is_refused():
    with pytest.raises(ApiError, match="X-Tenant"):
        Keyring([]).identify({"x-tenant": "t" * 129})


def test_either_header_may_hold_the_right_key():
    keyring = Keyring([ApiKey(key="k", tenant="t")])
    assert keyring.identify({"authorization": "Bearer stale", "x-api-key": "k"}).tenant == "t"
    assert keyring.identify({"authorization": "Bearer k", "x-api-key": "stale"}).tenant == "t"
