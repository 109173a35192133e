"""Keeps from the engines any grammar that would take long to compile.

An engine cannot stop a compilation, and size says little of its cost: a regular expression of a few
kilobytes can take hours. So one that is not plainly cheap is first tried in a process of its own.
"""

import asyncio
import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from actors.api.caller import CALLER
from actors.config.settings import Limits
from actors.engine.frontend.cache_scope import scoped

KINDS = "json", "regex", "grammar", "structural_tag", "choice"
# Within all of these, a grammar compiles in a few seconds at the very most.
CHEAP_BYTES, CHEAP_PROPERTY_PAIRS, CHEAP_QUANTIFIERS = 256 << 10, 200_000, 16
_QUANTIFIER, _LONG_REPEAT = re.compile(r"[?*+{]"), re.compile(r"\{[\d, ]*\d{3}")
TRIAL = Path(__file__).with_name("grammar_trial.py")


class GrammarCheck:
    """Holds the verdicts of recent trials, which run one at a time."""

    def __init__(self, limits: Limits, backend: str) -> None:
        self._limits = limits
        # vLLM's other backends compile lazily, or under a time limit.
        self._tries = backend.startswith(("auto", "xgrammar"))
        self._verdicts: LRUCache[str, bool] = LRUCache(4096)
        self._turns = asyncio.Lock()

    async def refuse_if_costly(self, params: SamplingParams) -> None:
        limits, asked = self._limits, params.structured_outputs
        if not (kind := next((kind for kind in KINDS if getattr(asked, kind, None)), None)):
            return
        value = getattr(asked, kind)
        text = value if isinstance(value, str) else json.dumps(value)
        if len(text) > limits.grammar_bytes:
            raise _refusal(f"has over {limits.grammar_bytes} characters (grammar_bytes)")
        sizes, patterns = _parts(kind, text)
        if max(sizes, default=0) > limits.grammar_properties:
            most = limits.grammar_properties
            raise _refusal(f"has an object of over {most} properties (grammar_properties)")
        cheap = (
            len(text) <= CHEAP_BYTES
            and sum(size**2 for size in sizes) <= CHEAP_PROPERTY_PAIRS
            and len(_QUANTIFIER.findall(patterns)) <= CHEAP_QUANTIFIERS
            and not _LONG_REPEAT.search(patterns)
        )
        if self._tries and kind != "choice" and not cheap and not await self._passes(kind, text):
            raise _refusal(f"takes over {limits.grammar_s:g} s to compile (grammar_s)")

    async def _passes(self, kind: str, text: str) -> bool:
        job = json.dumps([kind, text, self._limits.grammar_s])
        if (key := scoped(CALLER.get(), job)) not in self._verdicts:
            async with self._turns:
                if key not in self._verdicts:
                    self._verdicts[key] = await _trial(job.encode())
        return self._verdicts[key]


async def _trial(job: bytes) -> bool:
    """vLLM cancels this when the client leaves. It also judges a grammar that is simply wrong."""
    # asyncio would fork the whole gateway, where this takes a millisecond.
    command = [sys.executable, "-P", str(TRIAL)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)  # noqa: ASYNC220
    try:
        await asyncio.to_thread(process.communicate, job)
    finally:
        process.kill()
    return process.returncode not in (-signal.SIGPROF, -signal.SIGKILL, -signal.SIGSEGV)


def _parts(kind: str, text: str) -> tuple[list[int], str]:
    """How many properties each of its objects has, and all its regular expressions and rules."""
    if kind in ("regex", "grammar"):
        return [], text
    try:
        nodes = list(_objects(json.loads(text)))
    except (ValueError, RecursionError):
        return [], ""  # vLLM refuses it.
    sizes = [len(node["properties"]) for node in nodes if isinstance(node.get("properties"), dict)]
    patterns = [node.get(key) for node in nodes for key in ("pattern", "grammar")]
    patterns += [key for node in nodes for key in _keys(node.get("patternProperties"))]
    return sizes, " ".join(pattern for pattern in patterns if isinstance(pattern, str))


def _keys(value: object) -> list[str]:
    return list(value) if isinstance(value, dict) else []


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        yield from _objects(child)


def _refusal(fault: str) -> VLLMValidationError:
    return VLLMValidationError(f"The schema or grammar {fault}.", parameter="structured_outputs")
