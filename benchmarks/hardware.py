"""`python -m benchmarks.hardware MODEL [VLLM FLAGS]`: checks Paceline on this machine's GPUs.

It compares outputs with `vllm serve`'s and throughput with each switch on and off, and then runs
the head-to-head. It exits with 1 if an output differs by more than rounding can explain.
With `--speech`, it listens to Qwen3-Omni instead, and exits with 1 if a stream runs dry.
"""

import base64
import io
import random
import sys
from collections.abc import Sequence
from typing import Any

import httpx
import torch
from PIL import Image

from benchmarks.harness import servers
from benchmarks.harness.arena import Arena
from benchmarks.harness.listening import listen
from benchmarks.harness.replay import replay
from benchmarks.harness.workloads import scaled_blend
from cluster.config import Config, WorkerGroup
from scheduler.targets import Targets

SWITCHES = {
    "both on": ("--steady-decode", "--token-major-mrope"),
    "steady decode off": ("--no-steady-decode", "--token-major-mrope"),
    "token-major M-RoPE off": ("--steady-decode", "--no-token-major-mrope"),
}
# Chunks of other lengths sum in another order, which bfloat16 shows in the second decimal.
TOLERANCE = 0.1

Answer = list[tuple[str, float]]
"""Each token with its logprob."""


def _questions() -> list[Any]:
    Image.frombytes("RGB", (448, 224), random.Random(0).randbytes(448 * 224 * 3)).save(
        picture := io.BytesIO(), "PNG"
    )
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    diary = " ".join(f"On day {day} it rained." for day in range(150))
    return [
        "What is the capital of France?",
        f"{diary} What was the weather like?",
        [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "Describe it."},
        ],
    ]


def _answers(url: str) -> list[Answer]:
    """A model that takes no images refuses that question, and its answer is empty."""
    answers: list[Answer] = []
    for question in _questions():
        request = {"messages": [{"role": "user", "content": question}], "max_tokens": 48}
        response = httpx.post(
            f"{url}/v1/chat/completions",
            json=request | {"temperature": 0, "logprobs": True},
            timeout=600,
            trust_env=False,
        )
        if response.status_code == 400 and not isinstance(question, str):
            answers.append([])
            continue
        tokens = response.raise_for_status().json()["choices"][0]["logprobs"]["content"]
        answers.append([(token["token"], token["logprob"]) for token in tokens])
    return answers


def difference(ours: Answer, theirs: Answer) -> float:
    """The largest gap in logprob up to the first other token, which a near tie may explain."""
    if bool(ours) != bool(theirs):
        return float("inf")
    largest = 0.0
    for (token, logprob), (their_token, their_logprob) in zip(ours, theirs, strict=False):
        largest = max(largest, abs(logprob - their_logprob))
        if token != their_token:
            break
    return largest


def speech(model: str, flags: Sequence[str]) -> int:
    """One listener, as many as the speaker has seats for, and twice that."""
    with servers.paceline(*flags, model=model) as server:
        seats = max(sum(speaker["seats"] for speaker in server.cluster()["speakers"]), 1)
        for listeners in 1, seats, 2 * seats:
            print(listen(server.url, listeners))
        return int(server.metric("paceline_audio_underruns_total") > 0)


def main(model: str, flags: Sequence[str]) -> bool:
    gpus = torch.cuda.device_count()
    gpus_each = Config(vllm_args=list(flags)).layout(WorkerGroup()).devices if gpus else 0
    with servers.vllm_serve(1, *flags, model=model, gpus_each=gpus_each) as (stock,):
        expected = _answers(stock.url)
        longest = stock.get("/v1/models").json()["data"][0]["max_model_len"]
    requests, shrink = (1000, 1) if gpus else (40, 16)
    workload = scaled_blend(requests, shrink, shrink, longest)

    agree = True
    for name, switches in SWITCHES.items():
        with servers.paceline("--replicas", "1", *switches, *flags, model=model) as server:
            largest = max(map(difference, _answers(server.url), expected))
            tokens_per_s = replay(server.url, model, workload.at_rate(100)).tokens_per_s
        print(f"{name}: {tokens_per_s:,.0f} tokens/s; logprobs within {largest:.1e} of vLLM's")
        agree &= largest <= TOLERANCE

    if gpus:
        budgets = (256, 512, 768, 1024, 2048, 4096)
        options: dict[str, Any] = {"replicas": gpus // gpus_each, "gpus_each": gpus_each}
        arena = Arena(
            "gpu", "measured", workload, Targets(50), flags, budgets, model=model, **options
        )
        arena.contest().show("head-to-head")
    else:
        print(
            "There is no GPU, so no head-to-head. `python -m benchmarks head-to-head` has a CPU's."
        )
    return agree


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if "--speech" in sys.argv:
        sys.exit(speech(sys.argv[1], sys.argv[2:]))
    sys.exit(not main(sys.argv[1], sys.argv[2:]))
