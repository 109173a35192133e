"""Tiny seeded Qwen checkpoints, media to send them, and what transformers makes of a request.

    checkpoint = qwen.build("qwen3-vl", folder)           # serve it with --dtype float32
    messages = qwen.chat(qwen.image(seed=1))              # OpenAI messages, with a data URL
    error = qwen.Reference(checkpoint).error(messages, token_ids, logprobs)

The weights are random, so the answers mean nothing. But one position off by one moves the logprobs
by far more than `TOLERANCE`, while it often leaves the tokens alone.
"""

import base64
import io
import tempfile
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.video_utils import VideoMetadata

Part = dict[str, Any]
Messages = list[dict[str, Any]]

TOLERANCE = 1e-4
MODELS = {
    "qwen3-vl": ("image", "video"),
    "qwen3-vl-moe": ("image", "video"),
    "qwen2.5-vl": ("image", "video"),
    "qwen3-omni": ("image", "video", "audio"),
}
"""The kinds of media that each model takes. `MEDIA` makes them."""

FRAMES_PER_SECOND = 2
SAMPLES_PER_SECOND = 16_000

_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_token": "<|audio_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_CHAT_TEMPLATE = """
{%- for message in messages -%}
  {{- '<|im_start|>' + message['role'] + '\n' -}}
  {%- if message['content'] is string -%}{{- message['content'] -}}{%- else -%}
    {%- for part in message['content'] -%}
      {%- if 'image' in part['type'] -%}<|vision_start|><|image_pad|><|vision_end|>
      {%- elif 'video' in part['type'] -%}<|vision_start|><|video_pad|><|vision_end|>
      {%- elif 'audio' in part['type'] -%}<|audio_start|><|audio_pad|><|audio_end|>
      {%- else -%}{{- part['text'] -}}{%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
"""


def build(name: str, folder: Path) -> Path:
    """Write the checkpoint of one of `MODELS` under `folder`, and return its path."""
    model = model_of(name, words := tokenizer())
    seed_weights(model)
    for weight_name, weight in model.named_parameters():
        if name == "qwen3-vl-moe" and "experts" in weight_name:
            # As in the published checkpoints. transformers reads either form, and vLLM only this.
            weight.data = weight.data.mT.contiguous()
    model.save_pretrained(folder / name, save_original_format=name != "qwen3-vl-moe")
    processor(name, words).save_pretrained(folder / name)
    return folder / name


def tokenizer() -> Any:
    words = hf.AutoTokenizer.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", extra_special_tokens=_TOKENS
    )
    words.chat_template = _CHAT_TEMPLATE
    return words


def seed_weights(model: Any) -> None:
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:
            weight.data = 0.1 * noise + name.endswith("weight")
        elif "embed_tokens" in name:
            weight.data = noise
        else:
            weight.data = (
                noise / (weight.shape[-1] if "experts" in name else weight[0].numel()) ** 0.5
            )


def model_of(name: str, tokenizer: Any) -> Any:
    ids = {role: tokenizer.convert_tokens_to_ids(token) for role, token in _TOKENS.items()}
    rope = {"rope_type": "default", "mrope_section": [12, 10, 10], "mrope_interleaved": True}
    text = {
        "vocab_size": 49_216,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 2048,
        "rope_parameters": rope | {"rope_theta": 10_000.0},
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    experts = {
        "head_dim": 64,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
    }
    vision = {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": 128,
    }
    deepstack = {"deepstack_visual_indexes": [0], "num_position_embeddings": 64}
    shared = {
        "image_token_id": ids["image_token"],
        "video_token_id": ids["video_token"],
        "vision_start_token_id": ids["vision_bos_token"],
        "vision_end_token_id": ids["vision_eos_token"],
    }
    if name == "qwen2.5-vl":
        text["rope_parameters"] |= {"mrope_section": [8, 12, 12], "mrope_interleaved": False}
        vision |= {"fullatt_block_indexes": [1], "window_size": 56, "tokens_per_second": 2}
        config = hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **shared)
        return hf.Qwen2_5_VLForConditionalGeneration(config)
    vision |= deepstack
    if name == "qwen3-vl":
        text |= {"head_dim": 64}
        config = hf.Qwen3VLConfig(text_config=text, vision_config=vision, **shared)
        return hf.Qwen3VLForConditionalGeneration(config)
    if name == "qwen3-vl-moe":
        text |= experts | {"tie_word_embeddings": False, "norm_topk_prob": True}
        config = hf.Qwen3VLMoeConfig(text_config=text, vision_config=vision, **shared)
        return hf.Qwen3VLMoeForConditionalGeneration(config)
    config = hf.Qwen3OmniMoeThinkerConfig(
        text_config=text | experts | {"shared_expert_intermediate_size": 0},
        vision_config=vision | {"image_size": 128, "apply_vit_abs_pos_embed": True},
        audio_config={
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 128,
            "d_model": 64,
            "output_dim": 128,
            "downsample_hidden_size": 16,
        },
        audio_token_id=ids["audio_token"],
        audio_start_token_id=ids["audio_bos_token"],
        audio_end_token_id=ids["audio_eos_token"],
        position_id_per_seconds=13,
        **shared,
    )
    return hf.Qwen3OmniMoeThinkerForConditionalGeneration(config)


def processor(name: str, tokenizer: Any) -> Any:
    pixels = {
        "patch_size": 14 if name == "qwen2.5-vl" else 16,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"shortest_edge": 32 * 32, "longest_edge": 512 * 512},
    }
    parts = {
        "tokenizer": tokenizer,
        "chat_template": _CHAT_TEMPLATE,
        "image_processor": hf.Qwen2VLImageProcessor(**pixels),
    }
    if name.startswith("qwen3-vl"):
        return hf.Qwen3VLProcessor(video_processor=hf.Qwen3VLVideoProcessor(**pixels), **parts)
    parts["video_processor"] = hf.Qwen2VLVideoProcessor(**pixels)
    if name == "qwen2.5-vl":
        return hf.Qwen2_5_VLProcessor(**parts)
    extractor = hf.WhisperFeatureExtractor(feature_size=128, return_attention_mask=True)
    return hf.Qwen3OmniMoeProcessor(feature_extractor=extractor, **parts)


def _part(kind: str, media_type: str, data: bytes) -> Part:
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def _noise(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)


def image(seed: int = 0, width: int = 256, height: int = 192) -> Part:
    """A PNG. At the default size it is 48 tokens, or 63 for Qwen2.5-VL."""
    file = io.BytesIO()
    Image.fromarray(_noise(seed, height, width)).save(file, "PNG")
    return _part("image", "image/png", file.getvalue())


def video(seed: int = 0) -> Part:
    """An MP4 of four frames.

    After a Qwen2.5-VL video that is longer, in positions, than it is wide, vLLM and transformers
    disagree on where the text goes on. This one is short enough for them to agree.
    """
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        codec = cv2.VideoWriter_fourcc(*"mp4v")
        writer = cv2.VideoWriter(file.name, codec, FRAMES_PER_SECOND, (160, 128))
        for frame in _noise(seed, 4, 128, 160):
            writer.write(frame)
        writer.release()
        return _part("video", "video/mp4", Path(file.name).read_bytes())


def audio(seed: int = 0) -> Part:
    """Three seconds of WAV."""
    samples = np.random.default_rng(seed).integers(-8000, 8000, 3 * SAMPLES_PER_SECOND, np.int16)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, SAMPLES_PER_SECOND, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return _part("audio", "audio/wav", file.getvalue())


MEDIA = {"image": image, "video": video, "audio": audio}


def chat(*media: Part, question: str = "What do you make of it?") -> Messages:
    content = [{"type": "text", "text": "Here:"}, *media, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def _decode(kind: str, part: Part) -> Any:
    data = base64.b64decode(part[f"{kind}_url"]["url"].split(",")[1])
    if kind == "image":
        return Image.open(io.BytesIO(data))
    if kind == "audio":
        with wave.open(io.BytesIO(data)) as reader:
            samples = np.frombuffer(reader.readframes(reader.getnframes()), np.int16)
        return samples.astype(np.float32) / 2**15
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        Path(file.name).write_bytes(data)
        capture, frames = cv2.VideoCapture(file.name), []
        while (frame := capture.read()[1]) is not None:
            frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        return np.stack(frames)


class Reference:
    """The checkpoint under transformers, with no part of vLLM involved."""

    def __init__(self, checkpoint: Path) -> None:
        architecture = hf.AutoConfig.from_pretrained(checkpoint).architectures[0]
        self.model = getattr(hf, architecture).from_pretrained(checkpoint, dtype=torch.float32)
        self._processor = hf.AutoProcessor.from_pretrained(checkpoint)

    def error(
        self,
        messages: Messages,
        token_ids: Sequence[int],
        logprobs: Sequence[float],
        swap_axes: bool = False,
    ) -> float:
        """The furthest that any of an answer's logprobs is from transformers'."""
        expected = self.logprobs(messages, token_ids, swap_axes)
        return max(abs(ours - theirs) for ours, theirs in zip(logprobs, expected, strict=True))

    @torch.inference_mode()
    def logprobs(
        self, messages: Messages, token_ids: Sequence[int], swap_axes: bool = False
    ) -> list[float]:
        """Each answer token's logprob. `swap_axes` exchanges height and width in the positions."""
        inputs, answer = self.prompt(messages), torch.tensor([token_ids])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], answer], dim=1)
        for name, value in ("attention_mask", 1), ("mm_token_type_ids", 0):
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.full_like(answer, value)], dim=1)
        axes = [0, 2, 1] if swap_axes else [0, 1, 2]
        thinker = getattr(self.model, "thinker", self.model)
        rotation = thinker.get_decoder().rotary_emb
        with rotation.register_forward_pre_hook(lambda _, args: (args[0], args[1][axes])):
            logits = thinker(**inputs).logits[0, -len(token_ids) - 1 : -1]
        return logits.log_softmax(-1).gather(1, answer.T)[:, 0].tolist()

    def prompt(self, messages: Messages) -> dict[str, Any]:
        text = self._processor.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
        media: dict[str, Any] = {}
        for kind, argument in ("image", "images"), ("video", "videos"), ("audio", "audio"):
            if found := [_decode(kind, part) for part in parts if part["type"] == f"{kind}_url"]:
                media[argument] = found
        if "videos" in media:
            media["do_sample_frames"] = False
            media["video_metadata"] = [
                VideoMetadata(n, fps=FRAMES_PER_SECOND, frames_indices=list(range(n)))
                for n in map(len, media["videos"])
            ]
        inputs = self._processor(text=[text], return_tensors="pt", **media)
        return {name: value for name, value in inputs.items() if name != "video_metadata"}
