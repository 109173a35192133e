"""Charges a request for the memory that its prompts take, and refuses what would harm an engine."""

import asyncio
from typing import Any

from vllm import SamplingParams
from vllm.exceptions import GracefulHTTPError, VLLMValidationError

from actors.api.caller import CALLER, Caller
from actors.api.errors import ApiError

# Bytes that a gateway holds for a prompt's token, a logprob in a response, and a character of text
# while it is being tokenized.
TOKEN_BYTES, LOGPROB_BYTES, TOKENIZER_BYTES = 48, 900, 110
# An answer's logprobs are charged for this many tokens. Most end long before their `max_tokens`.
CHARGED_ANSWER_TOKENS = 1000
# An embedding of a few thousand numbers, as a list and as JSON.
POOLED_BYTES = 1 << 17
LONG_TEXT_CHARACTERS = 1 << 18
# vLLM's sampler has tables of these widths. It raises in the middle of a step if a request does not
# fit, which ends the engine. `test_costs.py` compares them with vLLM's.
MOST_BIASED_TOKENS, MOST_STOP_TOKENS = 1024, 128


def charge(caller: Caller, size: int, what: str) -> None:
    """If it fails, it ends vLLM's handler, and the client gets the budget's own error."""
    try:
        if caller.memory is not None:
            caller.memory.charge(size, what)
    except ApiError as error:
        caller.error = error
        raise GracefulHTTPError(error.message, error.status) from None


def release(caller: Caller, size: int) -> None:
    if caller.memory is not None:
        caller.memory.release(size)


def prompt_bytes(encoded: bytes, tokens: int) -> int:
    """Media is held twice: in vLLM's tensors, and encoded for the links and for a failover."""
    return 2 * len(encoded) + TOKEN_BYTES * tokens


def logprob_bytes(params: SamplingParams, prompt_tokens: int, vocabulary: int) -> int:
    """For one choice."""

    def per_token(count: int | None) -> int:
        return 0 if count is None else 1 + (vocabulary if count < 0 else count)

    answer_tokens = min(params.max_tokens, CHARGED_ANSWER_TOKENS)
    in_prompt = per_token(params.prompt_logprobs) * prompt_tokens
    return LOGPROB_BYTES * (in_prompt + per_token(params.logprobs) * answer_tokens)


def refuse_wide_sampling(params: SamplingParams) -> None:
    widths = [
        ("logit_bias", params.logit_bias, MOST_BIASED_TOKENS),
        ("allowed_token_ids", params.allowed_token_ids, MOST_BIASED_TOKENS),
        ("stop_token_ids", params.min_tokens and params.all_stop_token_ids, MOST_STOP_TOKENS),
    ]
    for name, tokens, most in widths:
        if len(tokens or ()) > most:
            raise VLLMValidationError(
                f"{name} has {len(tokens)} tokens, and vLLM's sampler takes at most {most}.",
                parameter=name,
            )


def charge_for_tokenizing(renderer: Any) -> None:
    """Long texts take turns. Relies on the renderer tokenizing all text through this attribute."""
    tokenize, turns = renderer._tokenize_text_prompt_async, asyncio.Lock()

    async def charged(prompt: dict[str, Any], params: Any) -> Any:
        if len(prompt["prompt"]) < LONG_TEXT_CHARACTERS:
            return await tokenize(prompt, params)
        caller, size = CALLER.get(), TOKENIZER_BYTES * len(prompt["prompt"])
        async with turns:
            charge(caller, size, "the tokenizing of its text")
            try:
                return await tokenize(prompt, params)
            finally:
                release(caller, size)

    renderer._tokenize_text_prompt_async = charged
