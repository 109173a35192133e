import copy

import httpx
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers, pre_tokenizers

from actors.engine.frontend.token_cache import TokenCache, cut_pattern
from cluster.config import DEFAULT_MODEL

pytestmark = pytest.mark.engine

PARTS = (
    "<|im_start|>",
    "<|im_end|>",
    "<|im_",
    "end|>",
    "<",
    " ",
    "  ",
    "\n",
    "a",
    "The",
    "é",
    "́",
    "1",
)


@pytest.fixture(scope="module")
def plain():
    return transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)


def with_token(content, **options):
    return lambda tokenizer: tokenizer.add_tokens(
        [AddedToken(content, normalized=False, **options)]
    )


def like_sentencepiece(tokenizer):
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Strip()])
    backend.pre_tokenizer = pre_tokenizers.Metaspace("Ġ", prepend_scheme="first")


CHANGES = {
    "as it comes": lambda _: None,
    "a prefix for the first word": like_sentencepiece,
    "a token that takes the space after it": with_token("<|im_start|>", rstrip=True),
    "a token that takes the space before it": with_token("<|im_start|>", lstrip=True),
    "a token that reaches into another": with_token("a<|im_"),
    "a longer token that takes the space before it": with_token("<|im_end|>a", lstrip=True),
    "a token that must be a word": with_token("<|im_end|>", single_word=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_joined_pieces_are_the_whole_text_s_ids_or_the_text_is_not_cut(plain, change):
    CHANGES[change](tokenizer := copy.deepcopy(plain))
    pattern = cut_pattern(tokenizer)
    assert (pattern is None) == (change.endswith(("another", "a word")))
    cache = pattern and TokenCache(tokenizer, pattern, 1 << 20)

    @settings(max_examples=300, deadline=None, derandomize=True)
    @given(st.lists(st.sampled_from(PARTS), max_size=12).map("".join))
    def check(text):
        assert cache.ids(text, "") == tokenizer(text, add_special_tokens=False)["input_ids"]

    if cache:
        check()


def test_a_tokenizer_with_code_of_its_own_is_left_alone(plain):
    tokenizer = copy.copy(plain)
    tokenizer.__class__ = type("Own", (type(plain),), {"_encode_plus": lambda *_: None})
    assert cut_pattern(tokenizer) is None


def test_only_new_messages_are_tokenized_for_each_scope_apart_and_within_the_bound(plain):
    seen = []
    cache = TokenCache(
        lambda text, **o: seen.append(text) or plain(text, **o), cut_pattern(plain), 9000
    )
    first, second = "<|im_start|>one", "<|im_start|>two"
    for text, scope in (first, "a"), (first + second, "a"), (first, "b"):
        cache.ids(text, scope)
    assert seen == [first, second, first]
    cache.ids("".join(f"<|im_start|>{n}" for n in range(100)) + "x" * 10_000, "a")
    assert 4000 < cache.held_bytes <= 9000


def test_a_conversation_gets_the_template_s_ids_on_each_turn_and_too_long_a_one_is_refused(
    server, plain
):
    messages = []
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
        for turn in range(3):
            messages.append({"role": "user", "content": f"def f{turn}(x):\n    return x\n" * 170})
            body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
            ids = client.post("/v1/chat/completions", json=body).json()["prompt_token_ids"]
            assert (
                ids == plain.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            )
        refused = client.post("/v1/chat/completions", json=body | {"messages": messages * 60})
    assert refused.status_code == 400 and "maximum context length" in refused.text
