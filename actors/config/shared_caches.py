"""Finds, in vLLM's flags, a cache that takes no notice of a request's salt and so mixes tenants.

It reads the words as text, because a configuration is checked before vLLM can be imported.
"""

import re
from collections.abc import Sequence

# These find stored blocks by their tokens alone. A test holds the list to vLLM's connectors.
UNSALTED_CONNECTORS = (
    "ExampleConnector",
    "FlexKVConnectorV1",
    "HF3FSKVConnector",
    "LMCacheConnectorV1",
)
_CONNECTOR = re.compile(rf"\b({'|'.join(UNSALTED_CONNECTORS)}|kv_connector_module_path)\b")
_SUFFIX_DRAFTS = re.compile(r"\b(method|model)\W+suffix(?![\w./-])")
_NO_CORPUS = re.compile(r"suffix.decoding.(corpus.tokens|max.cached.requests)\W+0\b")
_OR_SHARE = "or set a top-level `cache_scope` if the tenants trust each other"


def mixing_fault(words: Sequence[str]) -> str | None:
    """Why tenants cannot be kept apart on an engine with these flags, if they cannot."""
    text = " ".join(words)
    if connector := _CONNECTOR.search(text):
        return (
            f"with {connector[1]}, one tenant could be served another's cached prompt. "
            f"Use --kv-offloading-size or LMCacheMPConnector, {_OR_SHARE}"
        )
    if _SUFFIX_DRAFTS.search(text) and not _NO_CORPUS.search(text):
        return (
            "suffix decoding drafts from other tenants' answers, which its speed would reveal. "
            f'Add "suffix_decoding_corpus_tokens": 0 to --speculative-config, {_OR_SHARE}'
        )
    return None
