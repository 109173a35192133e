"""Turns a stream's codes into samples, a chunk at a time, exactly as one decode of them all would.

code2wav is a transformer, whose cache a stream keeps, and then convolutions, which are run again on
the last few frames before a chunk. They give no samples for the very end of their input. So each
chunk begins at the absolute sample where the one before ended. transformers' own `chunked_decode`
begins it at a frame, and loses those samples.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache


def context_frames(code2wav: Any) -> int:
    """How many frames before its own a sample can depend on, or be held back for."""
    frames, steps_per_frame = 0.0, 1
    for module in itertools.chain(code2wav.upsample.modules(), code2wav.decoder.modules()):
        if isinstance(module, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
            steps_per_frame *= module.stride[0]
            reach = (module.kernel_size[0] - 1) * module.dilation[0] + 1 - module.stride[0]
            frames += reach / steps_per_frame
    return math.ceil(frames)


class Vocoder:
    """Holds one stream's cache in the transformer, and that one's last outputs."""

    def __init__(self, code2wav: Any, context: int) -> None:
        self._code2wav, self._context = code2wav, context
        self._cache = DynamicCache(config=code2wav.config)
        self._recent: list[torch.Tensor] = []
        self._frames = 0

    def render(self, codes: Sequence[Sequence[int]], given_frames: int) -> torch.Tensor:
        """The samples of all `codes`, beyond those that their first `given_frames` gave."""
        model = self._code2wav
        new = torch.tensor(codes[self._frames :], device=model.device).T[None]
        embeds = model.code_embedding(new + model.code_offset).mean(1)
        output = model.pre_transformer(inputs_embeds=embeds, cache=self._cache, use_cache=True)
        self._frames, frames = len(codes), len(codes) - given_frames
        hidden = torch.cat([*self._recent, output.last_hidden_state], 1)
        self._recent = [hidden[:, -self._context :]]

        samples = hidden[:, -(self._context + frames) :].transpose(1, 2)
        for block in itertools.chain(*model.upsample, model.decoder):
            samples = block(samples)
        return samples.flatten()[-frames * int(model.total_upsample) :].clamp(-1, 1).float()


def pcm16(samples: torch.Tensor) -> bytes:
    return bytes((samples * 32767).round().to("cpu", torch.int16).numpy().astype("<i2"))
