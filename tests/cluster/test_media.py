"""Media through a cluster. tests/actors/engine/test_media.py has the other models and cases."""

import psutil
import pytest

from benchmarks.harness.servers import paceline
from tests import qwen
from tests.media import CHUNK_TOKENS, FLAGS, ServedQwen

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    checkpoint = qwen.build("qwen3-vl", tmp_path_factory.mktemp("qwen"))
    flags = [*FLAGS, "--token-major-mrope", "--chunk-size", str(CHUNK_TOKENS)]
    with paceline(*flags, model=str(checkpoint)) as server:
        yield ServedQwen(server, "qwen3-vl", checkpoint)


def test_each_kind_of_media_in_chunks_and_after_a_prefix_hit(served):
    assert served.server.cluster()["replicas"][0]["chunk_size"] == CHUNK_TOKENS
    served.check_each_kind_in_chunks_and_after_a_prefix_hit()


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
