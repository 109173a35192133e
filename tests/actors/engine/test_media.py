"""Images, video and audio through the HTTP stack and a real engine, against transformers.

Each model runs here in one M-RoPE layout, and in mrope/test_models.py in the other.
"""

import base64
import functools
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest
from PIL import Image

from actors.engine import wire
from tests import qwen
from tests.actors.engine.local import local_server
from tests.media import CHUNK_TOKENS, FLAGS, ServedQwen

pytestmark = pytest.mark.engine

TOKEN_MAJOR = {"qwen3-vl": True, "qwen2.5-vl": False, "qwen3-omni": True}


@pytest.fixture(scope="module", params=TOKEN_MAJOR)
def served(request, tmp_path_factory):
    name = request.param
    checkpoint = qwen.build(name, tmp_path_factory.mktemp("qwen"))
    options = {"chunk_size": CHUNK_TOKENS, "token_major_mrope": TOKEN_MAJOR[name]}
    with local_server(*FLAGS, model=str(checkpoint), memory_bytes=256 << 20, **options) as server:
        yield ServedQwen(server, name, checkpoint)


def test_each_kind_of_media_in_chunks_and_after_a_prefix_hit(served):
    served.check_each_kind_in_chunks_and_after_a_prefix_hit()


def test_in_a_batch_mixed_with_text(served):
    everything = [qwen.MEDIA[kind](seed=1) for kind in served.kinds]
    served.check(qwen.chat(*everything), qwen.chat(), qwen.chat(qwen.image(2)), max_tokens=24)


def test_after_a_preemption(served):
    before = served.server.metric("paceline_preemptions_total")
    chats = [qwen.chat(qwen.MEDIA[kind](seed=3)) for kind in served.kinds]
    served.check(*chats, qwen.chat(qwen.image(4)), max_tokens=220)
    served.await_rise("paceline_preemptions_total", before)


def test_two_images_behind_the_same_text_share_no_prefix(served):
    served.check(qwen.chat(qwen.image(5)))
    details = served.check(qwen.chat(qwen.image(6))).prompt_tokens_details
    assert not (details and details.cached_tokens)


def test_two_tenants_images_under_one_uuid_are_each_answered_from_their_own(served):
    def ask(tenant, *parts, **fields):
        client = served.client.with_options(
            base_url=f"{served.server.keyed_url}/v1", api_key=tenant
        )
        return served.ask(qwen.chat(*parts), client=client, **fields)

    def sees(completion, seed):
        return served.error(qwen.chat(qwen.image(seed)), completion) < qwen.TOLERANCE

    uuid_alone = {"type": "image_url", "image_url": None, "uuid": "logo"}
    for seed, tenant in enumerate(["search", "ads", "mail"], 20):
        with pytest.raises(openai.BadRequestError, match="Cache miss"):
            ask(tenant, uuid_alone)
        assert sees(ask(tenant, qwen.image(seed) | {"uuid": "logo"}), seed)
    assert sees(ask("search", uuid_alone), 20) and sees(ask("maps", uuid_alone), 22)
    assert sees(ask("search", qwen.image(23) | {"uuid": "logo"}, cache_salt="a user"), 23)

    # With no uuid the answer is right anyway, and only the time would show a shared cache.
    for tenant in "search", "ads", "search":
        ask(tenant, qwen.image(24))
    jobs = [wire.decode_request(job.request) for job in served.server.line.started[-3:]]
    first, other, again = (job.mm_features[0].identifier for job in jobs)
    assert first == again != other


def test_a_gateway_takes_media_as_large_as_its_engine_does(served):
    limit = served.server.api._engine.input_processor.mm_encoder_cache_size
    assert limit == served.server.line._loop._scheduler.max_num_encoder_input_tokens >= 2048


def test_the_check_fails_when_two_axes_are_swapped(served):
    chat = qwen.chat(qwen.image(7))
    assert served.error(chat, served.ask(chat), swap_axes=True) > 10 * qwen.TOLERANCE


def at(url, kind="image"):
    return qwen.chat({"type": f"{kind}_url", f"{kind}_url": {"url": url}})


def data_url(media_type, data):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


@functools.cache
def huge_png():
    Image.new("1", (20_000, 20_000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_corrupt_and_oversized_media_get_400_and_harm_nobody(served):
    bad = [at(data_url(f"{kind}/x", b"not media"), kind) for kind in served.kinds]
    bad.append(at(data_url("image/png", huge_png())))
    bad.append(qwen.chat(*(qwen.image(seed, 512, 512) for seed in (8, 9))))  # Too many tokens.
    for chat in bad:
        with pytest.raises(openai.BadRequestError):
            served.ask(chat)
    served.check(qwen.chat(qwen.image(10)))


@pytest.fixture
def media_host():
    """Serves an image, and at /moved a redirect to itself under a name that is not allowed."""
    image = base64.b64decode(qwen.image(11)["image_url"]["url"].split(",")[1])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.paths.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", f"http://localhost:{host.server_port}/hidden")
            self.end_headers()
            self.wfile.write(image)

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        host.paths = []
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        yield host
        host.shutdown()


def test_media_are_fetched_only_from_allowed_hosts_even_after_a_redirect(served, media_host):
    port = media_host.server_port
    completion = served.ask(at(f"http://127.0.0.1:{port}/image"))
    assert served.error(qwen.chat(qwen.image(11)), completion) < qwen.TOLERANCE
    for url in f"http://localhost:{port}/hidden", f"http://127.0.0.1:{port}/moved":
        with pytest.raises(openai.BadRequestError, match="--allowed-media-domains"):
            served.ask(at(url))
    assert "/hidden" not in media_host.paths


def test_only_a_model_that_hears_transcribes_and_its_text_depends_on_the_sound(served):
    def transcribe(seed):
        part = qwen.MEDIA["audio"](seed=seed)
        data = part.get("input_audio", {}).get("data") or part["audio_url"]["url"].partition(",")[2]
        keyed = {"base_url": f"{served.server.keyed_url}/v1", "api_key": "search"}
        return (
            served.client.with_options(**keyed)
            .audio.transcriptions.create(
                model="qwen",
                file=("clip.wav", base64.b64decode(data)),
                temperature=0,
                extra_body={"max_completion_tokens": 8},
            )
            .text
        )

    if "audio" in served.kinds:
        assert transcribe(1) == transcribe(1) != transcribe(2)
        assert wire.decode_request(served.server.line.started[-1].request).cache_salt
    else:
        with pytest.raises(openai.BadRequestError, match="does not serve"):
            transcribe(1)


def test_decoded_images_count_against_the_gateway_s_memory(served):
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    with pytest.raises(openai.APIStatusError, match=r"its media.*memory_bytes") as caught:
        served.ask(qwen.chat({"type": "image_url", "image_url": {"url": url}}))
    assert caught.value.status_code == 413
