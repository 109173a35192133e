"""Tensor parallelism against transformers, and the other ways to split a model refused."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import torch
from vllm import EngineArgs

from actors.engine import arguments
from actors.engine.cpu import limits
from benchmarks.harness.servers import ROOT
from tests.actors.engine.cpu.ranks import PROMPT
from tests.seeded import CONFIGS, randomise, save

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each case's reference model, and what two ranks answered."""
    root, models = tmp_path_factory.mktemp("ranks"), {}
    for name in CONFIGS:
        models[name, "base"] = save(name, root / name)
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
        (
            "-tp 2 -dp 2 --enable-expert-parallel",
            "--tensor-parallel-size within data-parallel ranks",
        ),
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
    split = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    config = EngineArgs(str(tmp_path), skip_tokenizer_init=True, **split).create_engine_config()
    with pytest.raises(ValueError, match="--pipeline-parallel-size cannot be used on the CPU"):
        limits.refuse_unsupported(config)
