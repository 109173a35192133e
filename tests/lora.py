"""Seeded LoRA adapters for the default model, and what peft makes of them."""

import peft
import torch
from transformers import AutoModelForCausalLM

from cluster.config import DEFAULT_MODEL

TOLERANCE = 1e-3


class Peft:
    def __init__(self):
        base = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
        self._config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"])
        self._model = peft.get_peft_model(base, self._config).eval()

    def _seed(self, seed):
        """0 gives the base model."""
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self._model.named_parameters():
            if "lora_" in name:
                weight.data = 0.05 * bool(seed) * torch.randn(weight.shape, generator=generator)

    def save(self, seed, folder):
        self._seed(seed)
        self._model.save_pretrained(folder, save_embedding_layers=False)
        return str(folder)

    @torch.no_grad()
    def error(self, seed, prompt, tokens, logprobs):
        """The largest difference from peft's logprobs for these tokens."""
        self._seed(seed)
        logits = self._model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
        return (expected - torch.tensor(logprobs)).abs().max().item()
