"""What transformers makes of the default model."""

import functools

import pytest

from cluster.config import DEFAULT_MODEL


@functools.cache
def _model():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


def greedy(client, prompt, length, **extra):
    return client.completions.create(
        model=DEFAULT_MODEL,
        prompt=prompt,
        max_tokens=length,
        temperature=0,
        logprobs=0,
        extra_body={"ignore_eos": True, "return_token_ids": True} | extra,
    )


def assert_as_transformers(completion):
    """One forward pass over prompt and answer gives what greedy decoding would at each step."""
    import torch

    for choice in completion.choices:
        prompt, tokens = choice.prompt_token_ids, choice.token_ids
        with torch.no_grad():
            output = _model()(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens))
        best = output.logits[0].log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist()
        assert choice.logprobs.token_logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


def story(topic, sentences):
    return " ".join(f"On day {day} the {topic} went on as before." for day in range(sentences))
