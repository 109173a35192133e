"""Makes the codes of a frame for a batch of streams, which may differ from one frame to the next.

The talker gives each frame's first code, and its code predictor the others.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from actors.speaker.kv_rows import ATTENTION, KVRows
from actors.speaker.script import Script
from actors.speaker.weights import Sampling, Weights
from scheduler.audio import MOST_FRAMES

# These are fixed in transformers too. Of the talker's last codes, only the end may be said.
PREDICTOR_SAMPLING = Sampling(top_k=50, top_p=0.8, temperature=1.0)
SPECIAL_CODES = 1024


@dataclass(slots=True, eq=False)
class Talk:
    """One stream's state in the talker."""

    script: Script
    seed: int | None
    """With none, it takes the likeliest codes."""
    codes: list[Sequence[int]]
    rows: torch.Tensor
    """Its rows of the cache, of which `computed` are filled."""
    computed: int = 0
    shift: int = 0
    """From a frame's row to its position."""
    unread: tuple[torch.Tensor, torch.Tensor] | None = None
    said: set[int] = field(default_factory=set)


class Talker:
    def __init__(self, weights: Weights, cache_bytes: int) -> None:
        self._weights, self._talker = weights, weights.talker
        self._config = config = weights.config.talker_config
        self._talker.model.config._attn_implementation = ATTENTION
        self.cache = KVRows(config.text_config, cache_bytes, weights.embedding)
        self.device = weights.embedding.device
        # `generate` makes no whole frame of its last code.
        self.most_frames = min(weights.sampling.max_new_tokens - 1, MOST_FRAMES)
        self._barred = torch.zeros(config.text_config.vocab_size, device=self.device)
        self._barred[-SPECIAL_CODES:] = -torch.inf
        self._barred[config.codec_eos_token_id] = 0
        tables = self._talker.code_predictor.model.codec_embedding
        self._tables = [self._talker.model.codec_embedding, *tables]

    def read(self, talk: Talk, tokens: int) -> None:
        """Computes more of its prompt, and of the frames that another speaker has made."""
        if talk.unread is None:
            embeds, positions = talk.script.inputs(self._weights)
            talk.shift = int(positions[0, -1]) + 1 - len(embeds)
            if frames := range(len(talk.codes)):
                later = torch.arange(len(frames), device=self.device) + len(embeds) + talk.shift
                embeds = torch.cat([embeds, self._inputs([(talk, frame) for frame in frames])])
                positions = torch.cat([positions, later.expand(3, -1)], 1)
            talk.unread, talk.said = (embeds, positions), {codes[0] for codes in talk.codes}
        (embeds, positions), start = talk.unread, talk.computed
        self._compute(
            [talk], embeds[None, start:][:, :tokens], positions[:, None, start:][..., :tokens]
        )
        if talk.computed == len(embeds):
            talk.unread = None

    def talk(self, talks: Sequence[Talk]) -> list[bool]:
        """Adds a frame to each one's codes. False for one that has said all, and gets none."""
        embeds = self._inputs([(talk, len(talk.codes)) for talk in talks])[:, None]
        positions = self._tensor([[talk.computed + talk.shift] for talk in talks]).expand(3, -1, -1)
        hidden = self._compute(talks, embeds, positions)
        draws = self._tensor([self._draws(talk) for talk in talks]).T
        codes = [_sample(self._first_logits(talks, hidden), draws[0], self._weights.sampling)]

        predictor, cache = self._talker.code_predictor, DynamicCache()
        for table, head, draw in zip(self._tables, predictor.lm_head, draws[1:], strict=False):
            embeds = table(codes[-1])[:, None]
            embeds = torch.cat([hidden, embeds], 1) if len(codes) == 1 else embeds
            at = torch.arange(embeds.shape[1], device=self.device)[None] + cache.get_seq_length()
            last = _through(predictor.model, embeds, at, None, cache)[:, -1]
            codes.append(_sample(head(last), draw, PREDICTOR_SAMPLING))

        frames = torch.stack(codes, 1).tolist()
        goes_on = [frame[0] != self._config.codec_eos_token_id for frame in frames]
        for talk, frame, spoke in zip(talks, frames, goes_on, strict=True):
            if spoke:
                talk.codes.append(frame)
                talk.said.add(frame[0])
        return goes_on

    def _inputs(self, frames: Sequence[tuple[Talk, int]]) -> torch.Tensor:
        """For each of these frames, the embedding from which its codes follow."""
        opening = [self._config.codec_bos_id, *[0] * (len(self._tables) - 1)]
        codes = self._tensor(
            [talk.codes[frame - 1] if frame else opening for talk, frame in frames]
        )
        first, *others = (table(own) for table, own in zip(self._tables, codes.T, strict=True))
        has_others = self._tensor([[frame > 0] for _, frame in frames])
        words = self._weights.embedding[self._tensor([t.script.word(f) for t, f in frames])]
        return first + has_others * torch.stack(others).sum(0) + self._talker.text_projection(words)

    def _compute(
        self, talks: Sequence[Talk], embeds: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        for talk in talks:
            talk.computed += embeds.shape[1]
        mask = self.cache.choose([talk.rows[: talk.computed] for talk in talks], embeds.shape[1])
        return _through(self._talker.model, embeds, positions, mask, self.cache)

    def _first_logits(self, talks: Sequence[Talk], hidden: torch.Tensor) -> torch.Tensor:
        logits = self._talker.codec_head(hidden[:, -1]).float()
        said = torch.zeros(logits.shape, dtype=torch.bool)
        for row, talk in zip(said.numpy(), talks, strict=True):
            row[list(talk.said)] = True
        penalty = self._weights.sampling.repetition_penalty
        lowered = torch.where(logits < 0, logits * penalty, logits / penalty)
        return torch.where(said.to(self.device), lowered, logits) + self._barred

    def _draws(self, talk: Talk) -> list[float]:
        """They depend on neither the rest of the batch, nor on which speaker has the stream."""
        draw = random.Random(f"{talk.seed} {len(talk.codes)}").random
        return [0.0 if talk.seed is None else draw() for _ in self._tables]

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, device=self.device)


def _through(
    model: Any, hidden: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None, cache: Any
) -> torch.Tensor:
    """A decoder's own `forward` would make its mask for one length, which a batch does not have."""
    rotation = model.rotary_emb(hidden, positions)
    for layer in model.layers:
        hidden = layer(hidden, attention_mask=mask, cache=cache, position_embeddings=rotation)
    return model.norm(hidden)


def _sample(logits: torch.Tensor, draws: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Each draw is between 0 and 1. One of 0 takes the likeliest code."""
    best, codes = logits.float().topk(min(sampling.top_k, logits.shape[1]))
    chances = (best / sampling.temperature).softmax(1)
    sums = (chances * (chances.cumsum(1) - chances < sampling.top_p)).cumsum(1)
    return codes.gather(1, (sums < draws[:, None] * sums[:, -1:]).sum(1, keepdim=True))[:, 0]
