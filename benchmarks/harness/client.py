"""A streaming client that keeps each token and the time that it came."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
import msgspec


def connect(url: str, api_key: str | None = None) -> aiohttp.ClientSession:
    """Each request gets its own connection, so that they spread over the gateways."""
    return aiohttp.ClientSession(
        url,
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=900),
    )


@dataclass
class ClientStream:
    prompt: Sequence[int]
    length: int
    status: int | None = None
    retry_after: str | None = None
    error: str | None = None
    usage: dict[str, Any] | None = None
    tokens: list[int] = field(default_factory=list)
    sent_s: float = 0.0
    times_s: list[float] = field(default_factory=list)

    @property
    def first_token_s(self) -> float:
        return self.times_s[0] - self.sent_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.times_s)]

    async def run(self, session: aiohttp.ClientSession, **options: Any) -> "ClientStream":
        body = {
            "prompt": self.prompt,
            "max_tokens": self.length,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
        }
        self.sent_s = time.monotonic()
        try:
            async with session.post(
                "/v1/completions", json=body | options, read_bufsize=1 << 22
            ) as response:
                self.status, self.retry_after = response.status, response.headers.get("Retry-After")
                if response.status != 200:
                    self.error = (await response.json())["error"]["message"]
                    return self
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        self._take(msgspec.json.decode(line[6:]))
        except aiohttp.ClientError as error:
            self.error = repr(error)
        return self

    def _take(self, chunk: dict[str, Any]) -> None:
        if "error" in chunk:
            self.error = chunk["error"]["message"]
            return
        self.usage = chunk.get("usage")
        for choice in chunk["choices"]:
            tokens = choice["token_ids"] or ()
            self.tokens += tokens
            self.times_s += [time.monotonic()] * len(tokens)
