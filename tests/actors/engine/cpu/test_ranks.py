"""Tensor parallelism against transformers, and the other ways to split a model refused."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from vllm import EngineArgs

from actors.engine import arguments
from actors.engine.cpu import limits
from benchmarks.harness.servers import ROOT
from tests.actors.engine.cpu.ranks import PROMPT

pytestmark = pytest.mark.engine

SIZES = {
    "vocab_size": 1000,  # vLLM pads it, so the two ranks hold unequal parts.
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 16,
    "max_position_embeddings": 128,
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


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each case's reference model, and what two ranks answered."""
    root, models = tmp_path_factory.mktemp("ranks"), {}
    torch.manual_seed(0)
    for name, config in CONFIGS.items():
        models[name, "base"] = randomise(hf.AutoModelForCausalLM.from_config(config), "")
        models[name, "base"].save_pretrained(root / name)
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    adapted = peft.get_peft_model(copy.deepcopy(models["biases", "base"]), lora)
    models["biases", "adapter"] = randomise(adapted, "lora_")
    adapted.save_pretrained(root / "biases/adapter", save_embedding_layers=False)
    program = [sys.executable, "-m", "tests.actors.engine.cpu.ranks"]
    subprocess.run([*program, *(root / name for name in CONFIGS)], cwd=ROOT, check=True)
    return {
        (name, kind): (model, json.loads((root / name / "answers.json").read_text())[kind])
        for (name, kind), model in models.items()
    }


@pytest.mark.parametrize(
    ("name", "kind"), [("biases", "base"), ("biases", "adapter"), ("experts", "base")]
)
def test_two_ranks_give_the_tokens_and_logprobs_of_transformers(runs, name, kind):
    model, answer = runs[name, kind]
    tokens = answer["tokens"]
    with torch.inference_mode():
        expected = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    assert len(tokens) == len(PROMPT) + 8
    assert tokens[len(PROMPT) :] == expected[len(PROMPT) - 1 :].argmax(-1).tolist()
    chosen = expected[range(len(expected)), tokens[1:]].tolist()
    assert answer["logprobs"] == pytest.approx(chosen, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("-pp 2", "--pipeline-parallel-size"),
        ("-pcp 2", "--prefill-context-parallel-size"),
        ("-tp 2 -dcp 2", "--decode-context-parallel-size"),
        ("-tp 2 --enable-expert-parallel", "--enable-expert-parallel"),
    ],
)
def test_the_check_names_a_split_that_the_cpu_cannot_run(flags, named):
    first, *rest = flags.split("--")
    shared, group = first.split(), [f"--{flag}" for flag in rest]
    (fault,) = arguments.all_faults(shared, [([], [group])], on_cpu=True)
    assert fault.startswith(f"{named} cannot be used on the CPU")
    assert not arguments.all_faults(shared, [([], [group])])


def test_a_worker_refuses_such_a_split_before_it_loads(tmp_path):
    CONFIGS["experts"].architectures = ["Qwen3MoeForCausalLM"]
    CONFIGS["experts"].save_pretrained(tmp_path)
    split = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True}
    config = EngineArgs(str(tmp_path), skip_tokenizer_init=True, **split).create_engine_config()
    with pytest.raises(ValueError, match=r"--pipeline-parallel-size .* --enable-expert-parallel"):
        limits.refuse_unsupported(config)
