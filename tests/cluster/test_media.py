"""Images, video and audio through a running cluster, against transformers.

A cluster is slow to start, so each model runs here in one M-RoPE layout. The tests in
tests/actors/engine/mrope run it in the other.
"""

import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import psutil
import pytest
from PIL import Image

from benchmarks.harness.servers import Server, paceline, wait_for
from tests import qwen

pytestmark = pytest.mark.engine

CHUNK_TOKENS = 23
SWITCHES = {
    "qwen3-vl": "--token-major-mrope",
    "qwen2.5-vl": "--no-token-major-mrope",
    "qwen3-omni": "--token-major-mrope",
}


@dataclass
class Served:
    server: Server
    client: openai.OpenAI
    reference: qwen.Reference
    kinds: tuple[str, ...]

    def ask(self, messages, max_tokens=8, **options):
        return self.client.chat.completions.create(
            model="qwen",
            messages=messages,
            max_tokens=max_tokens,
            temperature=0,
            logprobs=True,
            extra_body={"ignore_eos": True, "return_token_ids": True},
            **options,
        )

    def error(self, messages, completion, **options):
        choice = completion.choices[0]
        logprobs = [token.logprob for token in choice.logprobs.content]
        return self.reference.error(messages, choice.token_ids, logprobs, **options)

    def check(self, *chats, max_tokens=8):
        """Send the chats at once, and compare each answer with transformers'."""
        with ThreadPoolExecutor(len(chats)) as pool:
            completions = list(pool.map(lambda chat: self.ask(chat, max_tokens), chats))
        for chat, completion in zip(chats, completions, strict=True):
            assert self.error(chat, completion) < qwen.TOLERANCE
        return completions[0].usage

    def await_rise(self, metric, above):
        wait_for(lambda: self.server.metric(metric) > above, 10, f"{metric} to exceed {above}")


@pytest.fixture(scope="module", params=SWITCHES)
def served(request, tmp_path_factory):
    checkpoint = qwen.build(request.param, tmp_path_factory.mktemp("qwen"))
    flags = [SWITCHES[request.param], "--dtype", "float32", "--served-model-name", "qwen"]
    flags += ["--chunk-size", str(CHUNK_TOKENS), "--enable-prompt-tokens-details"]
    # Room for two of the preemption test's requests to start, and not for both to finish.
    flags += ["--max-model-len", "400", "--num-gpu-blocks-override", "32"]
    flags += ["--allowed-media-domains", "127.0.0.1"]
    with (
        paceline(*flags, model=str(checkpoint)) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield Served(server, client, qwen.Reference(checkpoint), qwen.MODELS[request.param])


def test_each_kind_of_media_in_chunks_and_after_a_prefix_hit(served):
    for kind in served.kinds:
        media = qwen.MEDIA[kind]()
        chunks = served.server.metric("paceline_chunks_total")
        hits = served.server.metric("paceline_steady_decode_hits_total")
        usage = served.check(qwen.chat(media))
        # Every medium is longer than a chunk, so an edge falls inside it.
        served.await_rise("paceline_chunks_total", chunks + usage.prompt_tokens // CHUNK_TOKENS - 1)
        served.await_rise("paceline_steady_decode_hits_total", hits)

        usage = served.check(qwen.chat(media, question="And now?"))
        assert usage.prompt_tokens_details.cached_tokens >= 32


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


def test_the_check_fails_when_two_axes_are_swapped(served):
    chat = qwen.chat(qwen.image(7))
    assert served.error(chat, served.ask(chat), swap_axes=True) > 10 * qwen.TOLERANCE


def at(url, kind="image"):
    return qwen.chat({"type": f"{kind}_url", f"{kind}_url": {"url": url}})


def data_url(media_type, data):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def test_corrupt_and_oversized_media_get_400_and_harm_nobody(served):
    huge = io.BytesIO()
    Image.new("1", (20_000, 20_000)).save(huge, "PNG")
    bad = [at(data_url(f"{kind}/x", b"not media"), kind) for kind in served.kinds]
    bad.append(at(data_url("image/png", huge.getvalue())))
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


@pytest.mark.parametrize("served", ["qwen3-vl"], indirect=True)
def test_an_answer_about_an_image_carries_on_after_its_worker_is_killed(served):
    chat = qwen.chat(qwen.image(12))
    worker = psutil.Process(served.server.cluster()["replicas"][0]["pid"])
    tokens, logprobs = [], []
    for chunk in served.ask(chat, max_tokens=300, stream=True):
        if new := chunk.choices[0].logprobs:
            if not tokens:
                worker.kill()
            tokens += chunk.choices[0].token_ids
            logprobs += [token.logprob for token in new.content]
    assert len(tokens) == 300 and served.server.metric("paceline_failovers_total") == 1
    assert served.reference.error(chat, tokens, logprobs) < qwen.TOLERANCE
