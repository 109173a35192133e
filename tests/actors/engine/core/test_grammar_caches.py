from types import SimpleNamespace

import pytest
from vllm import SamplingParams
from vllm.config import ModelConfig, VllmConfig
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from actors.api.caller import Caller
from actors.engine.core.grammar_caches import keep_apart
from actors.engine.frontend.cache_scope import scoped
from cluster.config import DEFAULT_MODEL

pytestmark = pytest.mark.engine


def test_a_grammar_is_compiled_once_for_each_scope(monkeypatch):
    manager = StructuredOutputManager(VllmConfig(model_config=ModelConfig(DEFAULT_MODEL)))
    keep_apart(manager)
    compile_grammar, last = XgrammarBackend.compile_grammar, SimpleNamespace()

    def watched(backend, *arguments, **options):
        before = backend.compiler.get_cache_size_bytes()
        grammar = compile_grammar(backend, *arguments, **options)
        last.was_cached = backend.compiler.get_cache_size_bytes() == before
        return grammar

    def is_cached(scope, salt=None):
        asked = StructuredOutputsParams(regex="(yes|no)+")
        asked._backend = "xgrammar"
        key = scoped(Caller(cache_scope=scope, cache_salt=salt), salt)
        request = Request("id", [5], SamplingParams(structured_outputs=asked), None, cache_salt=key)
        manager.grammar_init(request)
        grammar = request.structured_output_request._grammar.result()
        assert grammar.accept_tokens("id", manager.tokenizer.encode("yes"))
        return last.was_cached

    monkeypatch.setattr(XgrammarBackend, "compile_grammar", watched)
    assert [is_cached("search"), is_cached("ads")] == [False, False]
    assert [is_cached("search"), is_cached("ads", "a user")] == [True, True]
