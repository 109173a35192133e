"""Clients of the modelled GPU, which check every token that they get."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.harness.modelled_tokens import FIRST_WORD, WORDS, answer
from benchmarks.harness.servers import START_S, wait_for

ENDLESS_TOKENS = 100_000
# A rolling update starts one engine after another.
PATIENCE_S = 2 * START_S


class Clients:
    """On leaving its block, stops the clients and raises the first fault that any of them met."""

    def __init__(self, url, key, *, keep_alive=False):
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"}
            | ({} if keep_alive else {"Connection": "close"}),
            timeout=PATIENCE_S,
            trust_env=False,
        )
        self._threads = ThreadPoolExecutor(64)
        self._stop = threading.Event()
        self._clients = []
        self.held = []
        """The tokens so far of each endless stream."""
        self.finished = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()
        self._http.close()
        for client in self._clients:
            client.result()

    def hold(self):
        """Opens a stream that outlasts any drain."""
        self.held.append(tokens := [])
        self._clients.append(self._threads.submit(self._stream, 40, ENDLESS_TOKENS, tokens))
        self.wait_for(lambda: tokens, "a first token")

    def repeat(self, prompt_tokens, output_tokens):
        """Sends one request after another."""

        def client():
            while not self._stop.is_set():
                self._stream(prompt_tokens, output_tokens, [])
                self.finished += 1

        self._clients.append(self._threads.submit(client))

    def await_progress(self):
        marks, finished = [(tokens, len(tokens) + 50) for tokens in self.held], self.finished
        self.wait_for(lambda: all(len(tokens) > mark for tokens, mark in marks), "more tokens")
        self.wait_for(lambda: self.finished > finished, "another answer")

    def wait_for(self, condition, what):
        """Gives up as soon as a client has."""
        wait_for(lambda: any(c.done() for c in self._clients) or condition(), PATIENCE_S, what)
        assert not any(client.done() for client in self._clients)

    def _stream(self, prompt_tokens, output_tokens, tokens):
        prompt = random.choices(range(FIRST_WORD, FIRST_WORD + WORDS), k=prompt_tokens)
        request = {"prompt": prompt, "max_tokens": output_tokens, "temperature": 0}
        request |= {"stream": True, "return_token_ids": True}
        with self._http.stream("POST", "/v1/completions", json=request) as response:
            assert response.is_success, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    assert "choices" in event, event
                    tokens += event["choices"][0]["token_ids"]
                if self._stop.is_set():
                    output_tokens = len(tokens)
                    break
        assert tokens == answer(prompt, output_tokens)
