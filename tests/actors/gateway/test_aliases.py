"""Aliases, keys' lists of models, and the lines that the log has for them."""

import asyncio
from collections import Counter

import pytest
from prometheus_client import CollectorRegistry
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from actors.api.caller import Caller
from actors.api.request_ids import with_request_ids
from actors.config.settings import ApiKey
from actors.gateway.accounts import Accounts
from actors.gateway.catalog import Catalog
from cluster.config import ConfigError, validate
from scheduler.gateway.aliases import choose
from tests.actors.gateway.support import http_app
from tests.actors.gateway.test_catalog import model
from tests.actors.gateway.test_http import client_of

CHAT = "/v1/chat/completions"
KEYS = [ApiKey(key="any"), ApiKey(key="few", name="search", models=["chat", "v2"])]


async def echo(scope, receive, send):
    request = Request(scope, receive)
    asked = await request.form() if "audio" in scope["path"] else await request.json()
    await JSONResponse(asked.get("model"))(scope, receive, send)


class Gateway:
    def __init__(self):
        self.lines = []
        sinks = [lambda record, _: self.lines.append(record)]
        self.catalog = Catalog(
            *(model(n, "generate", "transcription", app=echo) for n in ("v1", "v2"))
        )
        self.catalog.aliases = {"chat": {"v1": 3, "v2": 1}, "gpt-4o": {"v1": 1}}
        self.catalog.unmatched = Accounts("", [], CollectorRegistry(), sinks)
        for each in self.catalog.destinations:
            each.accounts = Accounts(each.names[0], [], CollectorRegistry(), sinks)
        self.app = with_request_ids(http_app(Response(), KEYS, catalog=self.catalog))

    def post(self, path=CHAT, key="any", headers=None, **options):
        headers = {"x-api-key": key} | (headers or {})
        return asyncio.run(client_of(self.app).post(path, headers=headers, **options))

    def answerer(self, *texts, **options):
        roles = ["user", "assistant"] * len(texts)
        messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
        return self.post(json={"model": "chat", "messages": messages}, **options).json()


def test_sessions_split_by_weight_and_a_larger_share_moves_none_away_from_it():
    sessions = [str(number).encode() for number in range(4000)]
    tenth, half = ({s for s in sessions if choose({"a": a, "b": 1}, s) == "b"} for a in (9, 1))
    assert (len(tenth), len(half)) == pytest.approx((400, 2000), rel=0.1)
    assert tenth < half


def test_one_question_that_is_asked_again_and_again_is_split_too():
    gateway = Gateway()
    answerers = Counter(gateway.answerer("Hello") for _ in range(300))
    assert 35 < answerers["v2"] < 120
    assert Counter(line.model for line in gateway.lines) == answerers


def test_a_session_stays_with_one_model_on_every_gateway_whether_or_not_it_has_a_name():
    gateways, seen = [Gateway(), Gateway()], set()
    for number in range(30):
        named = {"x-session-id": f"{number}"}
        (one,) = {gateways[n % 2].answerer(f"Turn {n}", headers=named) for n in range(4)}
        turns = [[f"Task {number}", *["Done.", "More."] * n] for n in range(4)]
        (other,) = {gateways[n % 2].answerer(*turn) for n, turn in enumerate(turns)}
        seen |= {("named", one), ("unnamed", other)}
    assert len(seen) == 4


def test_a_canary_gets_nothing_until_it_has_started():
    gateway = Gateway()
    gateway.catalog.destinations[1].has_started = False
    assert {gateway.answerer(f"{number}") for number in range(40)} == {"v1"}


def test_a_form_may_name_an_alias():
    form = {"data": {"model": "gpt-4o"}, "files": {"file": b"sound"}}
    assert Gateway().post("/v1/audio/transcriptions", **form).json() == "v1"


def test_a_key_can_neither_use_nor_see_a_model_outside_its_list():
    gateway = Gateway()
    names = "v1", "v2", "chat", "gpt-4o", None
    statuses = [gateway.post(key="few", json={"model": name}).status_code for name in names]
    assert statuses == [404, 200, 200, 404, 200]
    assert gateway.lines[-1].model == "v2"
    cards = [{"id": "v1"}, {"id": "v2"}]
    for allowed, listed in (None, "v1 v2 chat gpt-4o"), (KEYS[1].models, "v2 chat"):
        found = gateway.catalog.listed(cards, Caller(models=allowed))
        assert [card["id"] for card in found] == listed.split()


def test_a_model_that_serve_has_been_given_is_not_denied():
    async def is_coming(name):
        return name == "v3"

    (gateway := Gateway()).catalog.is_coming = is_coming
    assert [gateway.post(json={"model": n}).status_code for n in ("v3", "v4")] == [503, 404]


@pytest.mark.parametrize(
    ("content", "model", "reason"),
    [
        ('{"model": "v2"}', "v2", None),
        ('{"model": "v1"}', "", "not_found"),
        ("{", "", "bad_request"),
    ],
)
def test_a_response_s_id_finds_its_line_which_has_the_key_route_and_reason(content, model, reason):
    gateway = Gateway()
    response = gateway.post(key="few", content=content)
    (line,) = gateway.lines
    assert line.request_id == response.headers["x-request-id"]
    assert (line.key, line.route, line.model, line.reason) == ("search", CHAT, model, reason)


@pytest.mark.parametrize(("given", "is_kept"), [("mine", True), ("a b", False), ("a" * 129, False)])
def test_a_client_s_own_id_is_kept_if_it_is_plain(given, is_kept):
    response = Gateway().post(key="wrong", headers={"X-Request-Id": given})
    assert (response.headers["x-request-id"] == given) is is_kept


@pytest.mark.parametrize(("is_closing", "reason"), [(True, "gateway_stopped"), (False, None)])
def test_a_request_that_a_stopping_gateway_cuts_has_a_line_that_says_so(is_closing, reason):
    async def cut(*_):
        raise asyncio.CancelledError

    gateway = Gateway()
    gateway.catalog.is_closing, gateway.catalog.destinations[0].app = is_closing, cut
    with pytest.raises(asyncio.CancelledError):
        gateway.post(json={"model": "v1"})
    assert [line.reason for line in gateway.lines] == [reason]


@pytest.mark.parametrize(
    ("aliases", "named"),
    [
        ({"v1": "v1"}, "has the name of a model"),
        ({"chat": {"v1": 1, "v3": 1}}, "names v3"),
        ({"chat": {"v1": 0}}, "weight above 0"),
        ({"chat": {"v1": -1}}, "greater than or equal to 0"),
    ],
)
def test_a_bad_alias_is_refused(aliases, named):
    with pytest.raises(ConfigError, match=named):
        validate({"models": {"v1": {"model": "a/b"}}, "aliases": aliases})
