"""Packs the logprobs of `modelled_tokens` as vLLM's model runner would."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from benchmarks.harness.modelled_gpu.sequences import DeviceSequence
from benchmarks.harness.modelled_tokens import digests_of, preceding, ranked_tokens, score


def of_sampled(
    sequences: Sequence[DeviceSequence], sampled: Sequence[list[int]], vocabulary: int
) -> LogprobsLists | None:
    """A row for each token just sampled by a request that wants logprobs, all of one width."""
    wanted = [sequence.request.sampling_params.num_logprobs for sequence in sequences]
    counts = [0 if n is None else len(tokens) for n, tokens in zip(wanted, sampled, strict=True)]
    if not any(counts):
        return None
    width = max(vocabulary if n == -1 else n or 0 for n in wanted)
    digests, candidates = [], []
    for sequence, tokens in itertools.compress(zip(sequences, sampled, strict=True), counts):
        digests.append(preceding(sequence.digest, tokens, sequence.tokens))
        alternatives = ranked_tokens(digests[-1], width)
        if named := sequence.request.sampling_params.logprob_token_ids:
            alternatives[:, : len(named)] = named
        candidates.append(np.column_stack([tokens, alternatives]))
    token_ids = np.concatenate(candidates)
    logprobs, ranks = score(np.concatenate(digests), token_ids)
    return LogprobsLists(token_ids, logprobs, ranks[:, 0], [0, *itertools.accumulate(counts)])


def of_prompt(sequence: DeviceSequence, vocabulary: int) -> LogprobsTensors | None:
    """For a request whose prefill has just ended: a row for each prompt token but the first."""
    params, prompt = sequence.request.sampling_params, sequence.request.prompt_token_ids
    # A request that was preempted after its first token has had them already.
    if params.prompt_logprobs is None or sequence.prefill_tokens > len(prompt):
        return None
    start = params.prompt_logprob_start or 0
    digests = digests_of(prompt, params.seed or 0)[start:-1]
    if not len(digests):
        return None
    width = vocabulary if params.prompt_logprobs == -1 else params.prompt_logprobs
    token_ids = np.column_stack([prompt[start + 1 :], ranked_tokens(digests, width)])
    logprobs, ranks = score(digests, token_ids)
    return LogprobsTensors(*map(torch.from_numpy, (token_ids, logprobs, ranks[:, 0].copy())))
