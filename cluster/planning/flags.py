"""The flags of vLLM that the planner models, and the names of any others that could matter.

The planner does not import vLLM, so it has a parser of its own, which a test holds to vLLM's.
"""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from actors.config.layout import Layout
from actors.config.vllm_flags import is_flag

# The starts of the flags that change neither a step's time nor the cache. They are about the HTTP
# API, where the files and the other nodes are, and what is logged.
NO_EFFECT = (
    *("--allow", "--chat-template", "--default-chat-template", "--middleware", "--response-role"),
    *("--root-path", "--served-model-name", "--ssl-", "--enable-ssl", "--h11-", "--sse-"),
    *("--enable-auto-tool-choice", "--exclude-tools", "--tool-", "--reasoning-parser"),
    *("--enable-force-include-usage", "--enable-prompt-tokens-details", "--enable-request-id"),
    *("--download-dir", "--hf-token", "--load-format", "--revision", "--code-revision"),
    *("--tokenizer", "--trust-", "--seed", "--generation-config", "--enable-chunked-prefill"),
    *("--disable-access-log", "--disable-fastapi", "--disable-log", "--disable-uvicorn"),
    *("--uvicorn-", "--otlp-", "--max-log", "--scheduling-policy"),
    *("--master-", "--data-parallel-address", "--data-parallel-rpc-port"),
)


@dataclass(frozen=True)
class EngineFlags:
    """Each field is the flag of that name, with vLLM's default. None leaves the choice to vLLM."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    data_parallel_size_local: int | None = None
    nnodes: int = 1
    enable_expert_parallel: bool = False
    dtype: str = "auto"
    quantization: str | None = None
    gpu_memory_utilization: float | None = None
    enable_extensible_kv_cache: bool = True
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    kv_cache_dtype: str = "auto"
    block_size: int = 16
    enable_prefix_caching: bool = True
    max_model_len: int | None = None
    """FIT_CONTEXT asks for the longest context that the cache holds."""
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None

    @property
    def layout(self) -> Layout:
        return Layout.from_sizes(
            self.tensor_parallel_size * self.pipeline_parallel_size,
            *(self.data_parallel_size, self.enable_expert_parallel),
            *(self.nnodes, self.data_parallel_size_local),
        )


FIT_CONTEXT = -1


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def parse_flags(words: Sequence[str]) -> tuple[dict[str, object], list[str]]:
    """The `EngineFlags` that the words set, and the names of their flags that are not modelled.

    The values of those others are never returned, since one may be a secret.
    """
    dashed = [re.sub(r"^--[^=.]*", lambda name: name[0].replace("_", "-"), word) for word in words]
    given, rest = _parser().parse_known_args(dashed)
    names = dict.fromkeys(re.split("[=. ]", word)[0] for word in rest if is_flag(word))
    others = [name for name in names if not name.replace("--no-", "--", 1).startswith(NO_EFFECT)]
    return vars(given), others


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"Bad vLLM flag: {message.removeprefix('argument ')}.")


def _parser() -> _Parser:
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--tensor-parallel-size", "-tp", type=_count)
    add("--pipeline-parallel-size", "-pp", type=_count)
    add("--data-parallel-size", "-dp", type=_count)
    add("--data-parallel-size-local", "-dpl", type=_count)
    add("--nnodes", "-n", type=_count)
    add("--enable-expert-parallel", "-ep", action=switch)
    add("--dtype")
    add("--quantization", "-q")
    add("--gpu-memory-utilization", "--device-memory-utilization", type=_share)
    add("--enable-extensible-kv-cache", action=switch)
    add("--kv-cache-memory-bytes", type=_count)
    add("--num-gpu-blocks-override", type=_count)
    add("--kv-cache-dtype")
    add("--block-size", type=_count)
    add("--enable-prefix-caching", action=switch)
    add("--max-model-len", type=_context)
    add("--max-num-seqs", type=_count)
    add("--max-num-batched-tokens", type=_count)
    return parser


def _count(text: str) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    count = 0
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT]?)", text.strip()):
        number, unit = match[1] or match[3], match[2] or match[4]
        power = "kmgt".index(unit.lower()) + 1 if unit else 0
        count = int(float(number) * (1024 if unit.isupper() else 1000) ** power)
    if count < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return count


def _context(text: str) -> int:
    return FIT_CONTEXT if text.strip().lower() in ("auto", "-1") else _count(text)


def _share(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+|\d\.", text.strip()) or not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and at most 1")
    return float(text)
