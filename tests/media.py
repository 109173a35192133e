"""Asks a served Qwen checkpoint about media, and checks its answers against transformers."""

from concurrent.futures import ThreadPoolExecutor

import openai

from benchmarks.harness.servers import wait_for
from tests import qwen

CHUNK_TOKENS = 23
FLAGS = [
    *("--dtype", "float32", "--served-model-name", "qwen"),
    # Room for two of the preemption test's requests to start, and not for both to finish.
    *("--max-model-len", "400", "--num-gpu-blocks-override", "32"),
    *("--allowed-media-domains", "127.0.0.1"),
]


class ServedQwen:
    """`server` is a cluster or a `LocalServer`, started with `FLAGS` and `CHUNK_TOKENS`."""

    def __init__(self, server, name, checkpoint, reference=qwen.Reference):
        self.server = server
        self.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        self.reference = reference(checkpoint)
        self.kinds = qwen.MODELS[name]

    def ask(self, messages, max_tokens=8, client=None, stream=False, **fields):
        return (client or self.client).chat.completions.create(
            model="qwen",
            messages=messages,
            max_tokens=max_tokens,
            temperature=0,
            logprobs=True,
            stream=stream,
            extra_body={"ignore_eos": True, "return_token_ids": True} | fields,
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
        wait_for(lambda: self.server.metric(metric) > above, 30, f"{metric} to exceed {above}")

    def check_each_kind_in_chunks_and_after_a_prefix_hit(self):
        for kind in self.kinds:
            media = qwen.MEDIA[kind]()
            chunks = self.server.metric("paceline_chunks_total")
            hits = self.server.metric("paceline_steady_decode_hits_total")
            usage = self.check(qwen.chat(media))
            # Each image, video or clip is longer than a chunk, so an edge falls inside it.
            whole_chunks = usage.prompt_tokens // CHUNK_TOKENS
            self.await_rise("paceline_chunks_total", chunks + whole_chunks - 1)
            self.await_rise("paceline_steady_decode_hits_total", hits)

            usage = self.check(qwen.chat(media, question="And now?"))
            assert usage.prompt_tokens_details.cached_tokens >= 32
