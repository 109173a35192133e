"""Random comings and goings of requests, for comparing one rope state with another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

SLOTS = 6
MAX_LENGTH = 700
MAX_TOKENS = SLOTS * MAX_LENGTH


@dataclass
class Model:
    """A request's only media feature is the seed of its positions."""

    axes: int

    def get_mrope_input_positions(self, tokens: list[int], features: list[int]):
        if not features:
            return torch.arange(len(tokens)).expand(self.axes, -1), 0
        random = np.random.default_rng(features[0])
        positions = random.integers(2**20, size=(self.axes, len(tokens)))
        return torch.from_numpy(positions), int(random.integers(-len(tokens), 50))


@dataclass
class Step:
    slots: Tensor
    query_starts: Tensor
    prefill_lengths: Tensor
    computed: Tensor
    token_indices: Tensor
    expected: Tensor
    """`[axes, tokens]`, worked out from the model's positions."""


def random_steps(seed: int, axes: int, states: Sequence, count: int) -> Iterator[Step]:
    """Add requests to every state, and yield shuffled batches of chunks and decodes."""
    random, model = np.random.default_rng(seed), Model(axes)
    lengths, computed = np.zeros((2, SLOTS), np.int32)
    truth: dict[int, Tensor] = {}
    for _ in range(count):
        for slot in random.choice(SLOTS, 1 if truth else SLOTS, replace=False).tolist():
            for state in states:
                if hasattr(state, "release") and random.random() < 0.5:
                    state.release(slot)
            length = lengths[slot] = random.integers(1, random.choice([8, MAX_LENGTH - count]))
            computed[slot] = random.choice([0, random.integers(length)])  # A prefix may be cached.
            request = [0] * length, [int(random.integers(2**31))][: random.integers(2)]
            for state in states:
                state.init_prefill_positions(slot, model, *request)
            prompt, delta = model.get_mrope_input_positions(*request)
            answer = torch.arange(length, MAX_LENGTH).expand(axes, -1) + delta
            truth[slot] = torch.cat([prompt, answer], dim=1)

        slots = random.permutation(SLOTS)[: random.integers(1, SLOTS + 1)]
        sizes = np.clip(lengths - computed, 1, random.integers(1, 400, SLOTS))[slots]
        spans = [torch.arange(n) + computed[slot] for slot, n in zip(slots, sizes, strict=True)]
        yield Step(
            slots=torch.from_numpy(slots),
            query_starts=torch.from_numpy(np.cumsum([0, *sizes], dtype=np.int32)),
            prefill_lengths=torch.from_numpy(lengths),
            computed=torch.from_numpy(computed),
            token_indices=torch.cat(spans),
            expected=torch.cat([truth[s][:, i] for s, i in zip(slots, spans, strict=True)], dim=1),
        )
        computed[slots] += sizes
