"""The speaker: Qwen3-Omni's talker, code predictor and vocoder, from transformers."""
