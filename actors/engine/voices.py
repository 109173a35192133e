"""Reads the config of a model that is to speak. vLLM keeps only the thinker's part of it."""

from typing import Any

from transformers import AutoConfig

from actors.config.settings import StartupError


def speaking_config(source: Any) -> Any:
    """`source` is vLLM's arguments, or its `ModelConfig`. Raises unless the model has a talker."""
    config = AutoConfig.from_pretrained(
        source.model, revision=source.revision, token=source.hf_token
    )
    talker = getattr(config, "talker_config", None)
    if not (getattr(config, "enable_audio_output", False) and getattr(talker, "speaker_id", None)):
        raise StartupError(
            f"{source.model} has no talker, so it cannot speak. Leave `speech` out, or serve a "
            "model such as Qwen/Qwen3-Omni-30B-A3B-Instruct."
        )
    return config
