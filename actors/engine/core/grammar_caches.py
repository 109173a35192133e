"""Gives each cache scope its own compiled grammars.

A schema can take seconds to compile and no time when it is cached, so a shared cache would tell a
tenant that another has sent it.
"""

import copy
import functools
from typing import Any

import xgrammar
from cachetools import LRUCache
from vllm import envs
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

# The scopes that last sent a grammar keep their caches. Each has this share of vLLM's limit.
MOST_SCOPES, SHARE_OF_LIMIT = 32, 1 / 8


def keep_apart(manager: StructuredOutputManager) -> None:
    """Relies on the manager compiling each request's grammar in `_create_grammar`."""
    create = manager._create_grammar
    shared: dict[str, Any] = {}

    @functools.lru_cache(MOST_SCOPES)
    def backend_for(scope: str, kind: str) -> Any:
        return _with_empty_caches(shared[kind])

    def create_in_scope(request: Request, backend: Any) -> Any:
        if request.cache_salt:
            kind = type(backend).__name__
            shared[kind] = backend
            # A gateway's `scoped` puts the scope before the dot.
            backend = backend_for(request.cache_salt.partition(".")[0], kind)
        return create(request, backend)

    manager._create_grammar = create_in_scope


def _with_empty_caches(backend: Any) -> Any:
    """The copy shares the vocabulary's tables, which are large and slow to build."""
    own = copy.copy(backend)
    if isinstance(own, XgrammarBackend):
        own.compiler = _like(own.compiler)
        own.full_vocab_compiler = _like(own.full_vocab_compiler)
    elif hasattr(own, "cache"):  # Outlines has one, and Guidance has none.
        own.cache = LRUCache(int(128 * SHARE_OF_LIMIT))
    return own


def _like(compiler: xgrammar.GrammarCompiler) -> xgrammar.GrammarCompiler:
    # A compiler gives its vocabulary only through a grammar that it has compiled.
    vocabulary = compiler.compile_regex("a").tokenizer_info
    limit = int(SHARE_OF_LIMIT * envs.VLLM_XGRAMMAR_CACHE_MB * 2**20)
    return xgrammar.GrammarCompiler(vocabulary, cache_limit_bytes=limit)
