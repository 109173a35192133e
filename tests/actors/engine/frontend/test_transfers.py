"""No field of a request can name a host for a worker to connect to."""

import re
from pathlib import Path

import httpx
import msgspec
import pytest
import vllm
from vllm.config import ModelConfig
from vllm.entrypoints.launchers.app import build_app
from vllm.v1.engine import EngineCoreRequest

from actors.engine import arguments
from actors.engine.frontend.transfers import TRANSFER_FIELDS
from actors.gateway.catalog import MODEL_ROUTES
from actors.gateway.http import VLLM_ROUTES
from benchmarks.harness.servers import EMBEDDER
from cluster.config import DEFAULT_MODEL

pytestmark = pytest.mark.engine

CHAT = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 2},
    "/v1/responses": {"input": CHAT, "max_output_tokens": 2},
    "/v1/messages": {"messages": CHAT, "max_tokens": 2},
}
# The test's engine has no connector, and this name cannot resolve.
PEER = {"do_remote_prefill": True, "remote_host": "peer.invalid", "remote_port": 1}

# Each request field that is free-form or is named like an address, and why it is safe.
REVIEWED = {
    "refused": {*TRANSFER_FIELDS, "vllm_xargs"},
    "media, which a gateway fetches only from --allowed-media-domains": {
        "url",
        "image_url",
        "audio_url",
        "video_url",
    },
    "options for the gateway's chat template and media decoding": {
        "chat_template_kwargs",
        "media_io_kwargs",
        "mm_processor_kwargs",
    },
    "in OpenAI's schema, and never read by vLLM": {
        "file_url",
        "server_url",
        "source_website_url",
        "thumbnail_url",
    },
    "text for the prompt, by its name": {"questions"},
    "token ids, and labels that are echoed": {"logit_bias", "metadata"},
}
ADDRESS_LIKE = re.compile(r"(^|_)(ur[il]s?|host|addr|ip|port|endpoint|remote|peer|transfer)(_|$)")


def post(server, route, **fields):
    body = {"model": DEFAULT_MODEL} | BODIES[route] | fields
    return httpx.post(server.url + route, json=body, timeout=None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("field", ["kv_transfer_params", "ec_transfer_params"])
def test_a_transfer_field_gets_a_400_that_names_it_and_reaches_no_worker(
    server, field, route, stream
):
    started = len(server.line.started)
    for fields in {field: PEER}, {"vllm_xargs": {field: "peer.invalid"}}:
        response = post(server, route, stream=stream, **fields)
        assert response.status_code == 400
        error = response.json()["error"]
        assert error["param"] == field and error["message"].startswith(f"{field} is not accepted")
    assert len(server.line.started) == started


@pytest.mark.parametrize("route", BODIES)
def test_empty_transfer_fields_and_other_extra_arguments_are_served(server, route):
    fields = {"kv_transfer_params": None, "ec_transfer_params": {}, "vllm_xargs": {"mine": 1}}
    assert post(server, route, **fields).status_code == 200


def test_every_request_field_that_could_hold_an_address_has_been_reviewed():
    tasks = tuple({task for needed in MODEL_ROUTES.values() for task in needed})
    # vLLM adds the routes of pooling only for a model that pools.
    app = build_app(arguments.parse(DEFAULT_MODEL, []), tasks, ModelConfig(EMBEDDER))
    document = app.openapi()
    schemas, visited, suspects = document["components"]["schemas"], set(), set()

    def is_free_form(schema):
        options = schema.get("anyOf", [schema])
        return any(option.get("additionalProperties") for option in options)

    def visit(node, depth):
        if isinstance(node, list):
            for item in node:
                visit(item, depth)
        elif isinstance(node, dict):
            if isinstance(reference := node.get("$ref"), str) and (reference, depth) not in visited:
                visited.add((reference, depth))
                visit(schemas[reference.rpartition("/")[2]], depth)
            for name, schema in node.get("properties", {}).items():
                if ADDRESS_LIKE.search(name) or (depth == "top" and is_free_form(schema)):
                    suspects.add(name)
                visit(schema, "nested")
            visit([value for key, value in node.items() if key != "properties"], depth)

    for route, method in VLLM_ROUTES.items():
        if method == "POST":
            visit(document["paths"][route]["post"]["requestBody"], "top")
    assert suspects == set().union(*REVIEWED.values())


def test_vllm_s_engine_and_connectors_read_no_other_extra_argument():
    root = Path(vllm.__file__).parent
    sources = [*root.glob("v1/**/*.py"), *root.glob("distributed/**/*.py")]
    read = re.compile(r'extra_args(?: or \{\}\))?(?:\.get\(|\.pop\(|\[)\s*"(\w+)"')
    keys = {key for source in sources for key in read.findall(source.read_text())}
    assert keys == {*TRANSFER_FIELDS, "kv_cache_report_mode", "prefix_lm_len"}


def test_no_other_free_form_data_travels_from_a_gateway_to_an_engine():
    def free_form(struct):
        fields = msgspec.structs.fields(struct)
        return {f.name for f in fields if re.search(r"\bAny\b|\[str, str\]|Hint", str(f.type))}

    assert free_form(vllm.SamplingParams) == {"extra_args"}
    # No HTTP route sets `kv_hints`. The others go to the reasoning parser and the tracer.
    assert free_form(EngineCoreRequest) == {"kv_hints", "reasoning_parser_kwargs", "trace_headers"}
