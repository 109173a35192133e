"""A small seeded Qwen3-Omni that speaks, and what transformers' `generate` has it say.

The weights are random, so its audio is noise. It has the real model's shape of frames.
"""

import json
import time
from pathlib import Path

import torch
import transformers as hf

from tests import qwen

VOICES = {"ethan": 1090, "chelsie": 1091}
CODEBOOK, CODEC_EOS = 80, 1080
TTS_TOKENS = "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"


def build(
    folder: Path, frames: int = 40, code_groups: int = 16, ends_at: int | None = None
) -> Path:
    """An answer has this many frames. The talker ends it sooner, in place of the code `ends_at`."""
    tokenizer = qwen.tokenizer()
    tokenizer.add_tokens(["assistant", "<tool_call>", *TTS_TOKENS])
    id_of = tokenizer.convert_tokens_to_ids
    thinker = qwen.model_of("qwen3-omni", tokenizer).config.to_dict()
    thinker["text_config"]["num_hidden_layers"] = 3
    shared = "audio_token_id", "image_token_id", "video_token_id", "position_id_per_seconds"
    shared += "vision_start_token_id", "audio_start_token_id"
    layers = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    layers |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [4, 2, 2]}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    experts |= {"shared_expert_intermediate_size": 32, "rope_parameters": rope}
    groups = {"num_code_groups": code_groups}
    special = "eos_token", "nothink", "think_bos", "think_eos", "pad", "bos"
    talker = {
        "text_config": layers | experts | {"vocab_size": CODEBOOK + 1024, "head_dim": 16},
        "code_predictor_config": layers | groups | {"vocab_size": CODEBOOK, "head_dim": 16},
        "thinker_hidden_size": 128,
        "accept_hidden_layer": 2,
        "spatial_merge_size": 2,
        "speaker_id": VOICES,
        **{f"codec_{name}_id": CODEC_EOS + n for n, name in enumerate(special)},
        **{name: thinker[name] for name in shared},
        **groups,
    }
    vocoder = {"codebook_size": CODEBOOK, "num_quantizers": code_groups, "decoder_dim": 32}
    config = hf.Qwen3OmniMoeConfig(
        thinker_config=thinker,
        talker_config=talker,
        code2wav_config=layers | vocoder | {"sliding_window": 12},
        **{f"{name}_token_id": id_of(name) for name in ("system", "user", "assistant")},
        **{f"im_{edge}_token_id": id_of(f"<|im_{edge}|>") for edge in ("start", "end")},
        **{
            f"tts_{n}_token_id": id_of(t)
            for n, t in zip(("pad", "bos", "eos"), TTS_TOKENS, strict=True)
        },
    )
    model = hf.Qwen3OmniMoeForConditionalGeneration(config)
    qwen.seed_weights(model)
    with torch.no_grad():
        head = model.talker.codec_head.weight
        head[CODEC_EOS] = 0 if ends_at is None else 1.001 * head[ends_at]
        # A level like that of speech, well short of clipping.
        for name, weight in model.code2wav.decoder.named_parameters():
            weight *= 0.7 if "conv.weight" in name else 0.1
    model.save_pretrained(folder, max_shard_size="10MB")
    qwen.processor("qwen3-omni", tokenizer).save_pretrained(folder)
    (folder / "generation_config.json").write_text(
        json.dumps({"talker_max_new_tokens": frames + 1})
    )
    return folder


class Reference(qwen.Reference):
    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint)
        # Its talker looks for this in the wrong config, when a prompt has both audio and images.
        self.model.talker.config.audio_config = self.model.thinker.config.audio_config
        saved = json.loads((checkpoint / "generation_config.json").read_text())
        self.frames = saved["talker_max_new_tokens"] - 1
        self.speaking_s = 0.0
        """How long the last answer took, once its thinker had ended."""

    @torch.inference_mode()
    def say(self, messages, words, voice="ethan"):
        """The prompt's ids, the answer's, its codes and its samples, all greedy."""
        inputs, decoded, times_s = self.prompt(messages), [], []
        with (
            self.model.code2wav.register_forward_pre_hook(lambda _, args: decoded.append(args[0])),
            self.model.thinker.register_forward_hook(
                lambda *_: times_s.append(time.perf_counter())
            ),
        ):
            # It does not speak its last token, which it takes for the end.
            ids, samples = self.model.generate(
                **inputs,
                speaker=voice,
                thinker_max_new_tokens=words + 1,
                thinker_eos_token_id=None,
                thinker_do_sample=False,
                talker_do_sample=False,
                talker_max_new_tokens=self.frames + 1,
            )
        self.speaking_s = time.perf_counter() - times_s[-1]
        prompt, (codes,) = inputs["input_ids"][0].tolist(), decoded
        return prompt, ids[0, len(prompt) : -1].tolist(), codes[0].T.tolist(), samples.flatten()
