"""Model folders with no weights, in the families that people serve, and how each is served."""

import json
from dataclasses import dataclass, field

from cluster.config import DEFAULT_MODEL

TEXT = {
    "vocab_size": 49_280,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LINEAR = {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 3}
SLIDING = {
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2,
    "sliding_window": 1024,
}
MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e6,
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
    }
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _config(model_type, architecture, **fields):
    return {"model_type": model_type, "architectures": [architecture], "dtype": "bfloat16"} | fields


QWEN3 = _config("qwen3", "Qwen3ForCausalLM", **TEXT)
QWEN3_MOE = _config("qwen3_moe", "Qwen3MoeForCausalLM", **TEXT, **EXPERTS)
QWEN3_NEXT = _config(
    "qwen3_next", "Qwen3NextForCausalLM", **TEXT, **EXPERTS, **LINEAR, num_nextn_predict_layers=1
)
QWEN3_5 = _config("qwen3_5", "Qwen3_5ForConditionalGeneration", text_config=TEXT | LINEAR)
QWEN3_VL = _config("qwen3_vl", "Qwen3VLForConditionalGeneration", text_config=TEXT | MROPE)
QWEN3_OMNI = _config(
    "qwen3_omni_moe",
    "Qwen3OmniMoeForConditionalGeneration",
    thinker_config={"model_type": "qwen3_omni_moe_thinker", "text_config": TEXT | EXPERTS | MROPE},
)
GPT_OSS = _config(
    "gpt_oss",
    "GptOssForCausalLM",
    **TEXT,
    num_local_experts=16,
    sliding_window=128,
    quantization_config={"quant_method": "mxfp4"},
)
GEMMA3 = _config("gemma3", "Gemma3ForConditionalGeneration", text_config=TEXT | SLIDING)
GEMMA4 = _config(
    "gemma4",
    "Gemma4ForConditionalGeneration",
    text_config=TEXT | SLIDING | {"use_bidirectional_attention": "vision"},
    vision_config={"default_output_length": 280},
)


@dataclass(frozen=True)
class Deployment:
    config: dict
    flags: list[str] = field(default_factory=list)
    card: str = "h100"


def _speculate(method, **more):
    return [
        "--speculative-config",
        json.dumps({"method": method, "num_speculative_tokens": 3} | more),
    ]


DEPLOYMENTS = {
    "qwen3": Deployment(QWEN3, ["--reasoning-parser", "qwen3"]),
    "qwen3-tp2": Deployment(QWEN3, ["--tensor-parallel", "2", "--performance-mode", "throughput"]),
    "qwen3-ngram": Deployment(QWEN3, _speculate("ngram", prompt_lookup_max=4), "l4"),
    "qwen3-watermark": Deployment(QWEN3, ["--watermark-config", '{"key": 7}']),
    "qwen3-moe-fp8": Deployment(
        QWEN3_MOE | {"quantization_config": FP8}, ["--kv-cache-dtype", "fp8"]
    ),
    "qwen3-next-mtp": Deployment(QWEN3_NEXT, _speculate("mtp")),
    "qwen3.5": Deployment(QWEN3_5, ["--reasoning-parser", "qwen3", "--kv-offloading-size", "4"]),
    "qwen3-vl": Deployment(QWEN3_VL),
    "qwen3-vl-t4": Deployment(QWEN3_VL, card="t4"),
    "qwen3-omni": Deployment(QWEN3_OMNI),
    "gpt-oss": Deployment(GPT_OSS),
    "gemma3": Deployment(GEMMA3, ["--no-enable-prefix-caching"]),
    "gemma4": Deployment(GEMMA4, ["--kv-sharing-fast-prefill"]),
    "gemma4-l4": Deployment(GEMMA4, card="l4"),
}
SPREAD_MODEL = "qwen3-moe-fp8"
# For each engine of a replica: its node, its rank, that rank's place on the node, its GPUs there,
# and which of its rank's nodes that is.
SPREADS = {
    "-tp 2 -dp 2 -ep": [(0, 0, 0, 2, 0), (0, 1, 1, 2, 0)],
    "-dp 4 -ep --nnodes 2": [(0, 0, 0, 1, 0), (0, 1, 1, 1, 0), (1, 2, 0, 1, 0), (1, 3, 1, 1, 0)],
    "-tp 2 -pp 2 --nnodes 2": [(0, 0, 0, 2, 0), (1, 0, 0, 2, 1)],
    "-tp 4 -dp 2 -ep --nnodes 4": [(n, n // 2, 0, 2, n % 2) for n in range(4)],
}


def write_all(root):
    """Writes a folder for each deployment, under its name. They share one small tokenizer."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.add_tokens(["<think>", "</think>"])
    for name, deployment in DEPLOYMENTS.items():
        tokenizer.save_pretrained(root / name)
        (root / name / "config.json").write_text(json.dumps(deployment.config))
