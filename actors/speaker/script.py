"""Turns a conversation into the talker's inputs, as transformers' `generate` arranges them.

The talker reads the users' turns, and then the head of the answer with a voice. After that, its
input for each frame is one token of the answer plus the codes of the frame before.
"""

from collections.abc import Sequence
from typing import Any

import torch

from actors.common.messages import Heard
from actors.speaker.weights import Weights

# `<|im_start|>assistant\n`, and then the voice between other special codes.
HEAD_TOKENS, OPENING_ROWS = 3, 8


class Script:
    """Holds one answer's prompt, and the tokens that are to be spoken."""

    def __init__(self, config: Any, prompt: Sequence[int], voice: str) -> None:
        """Raises `ValueError` for a prompt that does not end in the assistant's turn."""
        self._config, self._voice = config, config.talker_config.speaker_id[voice]
        self._prompt = ids = torch.tensor(prompt)
        starts = ids == config.im_start_token_id
        turn_starts = torch.where(starts, torch.arange(len(ids)), 0).cummax(0).values
        roles = ids[(turn_starts + 1).clamp(max=len(ids) - 1)]
        self._answer_at = int(turn_starts[-1])
        if roles[-1] != config.assistant_token_id or len(ids) < self._answer_at + HEAD_TOKENS:
            raise ValueError("To be spoken, a prompt must end in the assistant's turn.")
        self._is_users = roles == config.user_token_id
        self.heard: list[Heard] = []
        self.words: list[int] = [*prompt[self._answer_at + HEAD_TOKENS :]]
        self.rows = int(self._is_users.sum()) + OPENING_ROWS

    def word(self, frame: int) -> int:
        """Past its last word, the answer must have ended."""
        if frame < len(self.words):
            return self.words[frame]
        is_end = frame == len(self.words)
        return int(self._config.tts_eos_token_id if is_end else self._config.tts_pad_token_id)

    def inputs(self, weights: Weights) -> tuple[torch.Tensor, torch.Tensor]:
        """The embedding of each of its `rows`, and their positions on the three axes."""
        config, codec, talker = self._config, self._config.talker_config, weights.talker
        head = self._prompt[self._answer_at :][:HEAD_TOKENS].tolist()
        opening = torch.tensor([*head, *[config.tts_pad_token_id] * 4, config.tts_bos_token_id])
        ids = torch.cat([self._prompt[self._is_users], opening])
        embeds = talker.text_projection(weights.embedding[ids])
        codes = codec.codec_nothink_id, codec.codec_think_bos_id, codec.codec_think_eos_id
        codes_in = torch.tensor([*codes, self._voice, codec.codec_pad_id])
        embeds[-len(codes_in) :] += talker.model.codec_embedding.weight[codes_in]

        positions, shift = torch.arange(len(ids)).repeat(3, 1), 0
        row_of, thinker = self._is_users.cumsum(0) - 1, config.thinker_config
        media = torch.tensor(
            [thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id]
        )
        for item in sorted(self.heard, key=lambda item: item.start):
            if not self._is_users[item.start]:
                continue
            own = _tensor(item.positions, torch.int64).view(3, -1)
            own, start = own - own.min(), int(row_of[item.start])
            end = start + own.shape[1]
            states = _tensor(item.states, getattr(torch, item.dtype)).view(end - start, -1)
            is_media = torch.isin(ids[start:end], media)
            embeds[start:end][is_media] = talker.hidden_projection(states[is_media].to(embeds))
            # An image's tokens share positions, so the text after it comes that much earlier.
            positions[:, start:end] = start + shift + own
            positions[:, end:] += (saved := int(own.max()) + 1 - own.shape[1])
            shift += saved
        return embeds, positions.to(embeds.device)


def _tensor(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)
