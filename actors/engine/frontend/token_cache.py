"""Tokenizes only the messages of a conversation that this gateway has not seen.

A Hugging Face tokenizer first splits a text at its added tokens, and then works on each part alone.
So a text may be cut just before such a token, and the pieces' ids joined, unless something can
reach across that cut. `cut_pattern` rules out each way in which something could.
"""

import re
import sys
import threading
from array import array
from collections.abc import Sequence
from typing import Any

import tokenizers
from cachetools import LRUCache
from vllm.renderers.hf import BaseHfRenderer

from actors.api.caller import CALLER
from actors.engine.frontend.cache_scope import scoped

# A shorter text is tokenized in about the time that it takes to look its pieces up.
LEAST_CHARACTERS = 4096
# What the cache holds for a piece beside its text and its ids.
ENTRY_BYTES = 400
# These classes pass a text to the Rust tokenizer as it is.
PLAIN_MODULES = (
    "vllm.tokenizers.hf",
    "transformers.tokenization_utils_base",
    "transformers.tokenization_utils_tokenizers",
)


def cut_pattern(tokenizer: Any) -> re.Pattern[str] | None:
    """Matches just before each token at which a text may be cut. None if there are none."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    encoders = (c for c in type(tokenizer).__mro__ if vars(c).keys() & {"__call__", "_encode_plus"})
    if type(backend) is not tokenizers.Tokenizer or tokenizer.split_special_tokens:
        return None
    if any(c.__module__ not in PLAIN_MODULES for c in encoders):
        return None
    added = backend.get_added_tokens_decoder().values()
    if getattr(backend.model, "dropout", None) or any(token.single_word for token in added):
        return None
    # A token that begins with one of these could lie within another, or within the white space
    # that another strips.
    inner = {character for token in added for character in token.content[1:]}
    template = f"{tokenizer.chat_template} {tokenizer.eos_token}"
    unsafe = [token.content for token in added if token.lstrip or token.normalized]
    cuts = [
        token.content
        for token in added
        if token.content in template
        and not (token.content[0] in inner or token.content[0].isspace())
        and not any(other.startswith(token.content) for other in unsafe)
    ]
    return re.compile("|".join(map(re.escape, cuts))) if cuts else None


class TokenCache:
    """Holds the ids of pieces of text, for each cache scope apart, within a bound in bytes."""

    def __init__(self, tokenizer: Any, pattern: re.Pattern[str], most_bytes: int) -> None:
        self._tokenizer = tokenizer
        self._pattern = pattern
        self._pieces: LRUCache[tuple[str, str], tuple[int, array[int]]] = LRUCache(
            most_bytes, lambda entry: entry[0]
        )
        self._lock = threading.Lock()

    @property
    def held_bytes(self) -> float:
        return self._pieces.currsize

    def ids(self, text: str, scope: str) -> list[int]:
        starts = [0, *(match.start() for match in self._pattern.finditer(text, 1))]
        pieces = [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
        with self._lock:
            known = {piece: self._pieces.get((scope, piece)) for piece in pieces}
        if new := [piece for piece, entry in known.items() if entry is None]:
            known |= self._learn(new, scope)
        ids = array("i")
        for piece in pieces:
            ids += known[piece][1]  # type: ignore[index]
        return ids.tolist()

    def _learn(self, pieces: Sequence[str], scope: str) -> dict[str, tuple[int, "array[int]"]]:
        learned = {}
        for piece in pieces:
            ids = array("i", self._tokenizer(piece, add_special_tokens=False)["input_ids"])
            learned[piece] = ENTRY_BYTES + sys.getsizeof(piece) + sys.getsizeof(ids), ids
        with self._lock:
            for piece, entry in learned.items():
                if entry[0] <= self._pieces.maxsize:
                    self._pieces[scope, piece] = entry
        return learned


def reuse_tokens(renderer: Any, most_bytes: int) -> None:
    """Relies on the renderer tokenizing each text through `_tokenize_prompt`, on its threads."""
    tokenizer, afresh = renderer.tokenizer, renderer._tokenize_prompt
    is_plain = type(renderer)._tokenize_prompt is BaseHfRenderer._tokenize_prompt
    if not is_plain or (pattern := cut_pattern(tokenizer)) is None:
        return
    cache, adds_tokens = (
        TokenCache(tokenizer, pattern, most_bytes),
        tokenizer.num_special_tokens_to_add(),
    )

    def tokenize(prompt: dict[str, Any], params: Any) -> Any:
        if (
            len(prompt["prompt"]) < LEAST_CHARACTERS
            or params.truncate_prompt_tokens is not None
            or (params.add_special_tokens and adds_tokens)
            or renderer._wants_offsets(prompt, params)
        ):
            return afresh(prompt, params)
        ids = cache.ids(prompt["prompt"], scoped(CALLER.get(), None))
        # vLLM stops one token past the context, and refuses the prompt by that length.
        return renderer._build_tokens_prompt(
            ids[: params.get_encode_kwargs()["max_length"]], prompt
        )

    renderer._tokenize_prompt = tokenize
