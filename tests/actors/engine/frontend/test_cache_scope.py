"""No route lets a tenant reach another's cached prompts. `../test_media.py` has the media."""

import itertools

import httpx
import pytest

from actors.engine import wire
from cluster.config import DEFAULT_MODEL

pytestmark = pytest.mark.engine

NUMBERS = itertools.count()


def chat(text):
    """The template's own system prompt would begin every test's prompt alike."""
    return [{"role": "system", "content": text}, {"role": "user", "content": "Well?"}]


BODIES = {
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/completions?beams": lambda text: {"prompt": text, "use_beam_search": True},
    "/v1/chat/completions": lambda text: {"messages": chat(text), "n": 2},
    "/v1/chat/completions/batch": lambda text: {"messages": [chat(text)]},
    "/v1/responses": lambda text: {"input": chat(text), "max_output_tokens": 2},
    "/v1/messages": lambda text: {"system": text, "messages": chat(text)[1:]},
    "/generative_scoring": lambda text: {"query": text, "items": ["a"], "label_token_ids": [5]},
}


@pytest.fixture
def ask(server):
    """Sends one new text as any tenant. Gives its cached tokens, and its keys at admission."""
    text = f"Text {next(NUMBERS)}. " + "Read this file. " * 150

    def send(tenant, route="/v1/completions", **fields):
        before = len(server.line.started)
        url = server.url if tenant is None else server.keyed_url
        body = {"model": DEFAULT_MODEL, "max_tokens": 2} | BODIES[route](text) | fields
        response = httpx.post(url + route, json=body, headers={"x-api-key": tenant or ""})
        assert response.status_code == 200, response.text
        first = server.line.started[before]
        send.salt = wire.decode_request(first.request).cache_salt
        return server.line.cached_tokens[first.id], set(first.prefix_keys)

    return send


@pytest.mark.parametrize("route", BODIES)
def test_a_prompt_is_cached_for_its_tenant_alone(ask, route):
    _, keys = ask("search", route)
    cached, other_keys = ask("ads", route)
    assert cached == 0 and keys and not keys & other_keys
    # vLLM computes a whole prompt if its logprobs are wanted, as they are for a score.
    cached, same_keys = ask("search", route)
    assert same_keys == keys and (cached > 500 or route == "/generative_scoring")


@pytest.mark.parametrize("tenants", [("mail", "maps"), (None, None)])
def test_tenants_of_one_scope_share_and_so_do_callers_with_no_keys(ask, tenants):
    assert ask(tenants[0])[0] == 0
    assert ask(tenants[1])[0] > 500


def test_a_client_s_salt_narrows_its_scope_and_never_widens_it(ask):
    ask("search")
    for salt in ask.salt, "search", "mine":
        for tenant in "ads", "search", None:
            assert ask(tenant, cache_salt=salt)[0] == 0
    assert ask("search", cache_salt="mine")[0] > 500
