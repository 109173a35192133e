"""Tiny checkpoints with seeded weights, for splitting over several devices."""

import torch
import transformers as hf

SIZES = {
    "vocab_size": 1000,  # vLLM pads it, so two ranks hold unequal parts.
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "eos_token_id": None,
}
BIASES = {"attention_bias": True, "mlp_bias": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
CONFIGS = {
    "biases": hf.LlamaConfig(**SIZES, **BIASES, num_key_value_heads=2, tie_word_embeddings=True),
    # Both ranks hold a copy of the one KV head.
    "experts": hf.Qwen3MoeConfig(**SIZES, **EXPERTS, num_key_value_heads=1, mlp_only_layers=[0]),
}


def randomise(model, part):
    """transformers starts biases at 0, and peft half of each adapter, which would hide faults."""
    for name, weight in model.named_parameters():
        if part in name:
            weight.data = 0.2 * torch.randn_like(weight) + ("norm" in name)
    return model.eval()


def save(name, folder):
    """Returns the model."""
    torch.manual_seed(0)
    model = randomise(hf.AutoModelForCausalLM.from_config(CONFIGS[name]), "")
    model.save_pretrained(folder)
    return model
