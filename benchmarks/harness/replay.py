"""Replays a workload against a server with `vllm bench serve`, vLLM's own load generator."""

import argparse
import contextlib
import io
import itertools
import json
import tempfile
from collections import Counter
from dataclasses import dataclass

import psutil
from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.harness.judge import Judge
from scheduler.simulation.judging.scoring import enough_are_good, longest_from
from scheduler.simulation.workload import Workload

# The generator makes a span's tokens from its id. No id is used twice, so every run starts cold.
_span_ids = itertools.count()
# A virtual machine's host takes time in pauses, and one pause spoils every stream.
MOST_STOLEN_SHARE = 0.01


@dataclass(frozen=True)
class Replay:
    requests: int
    served: list[tuple[int, float, list[float]]]
    """For each request that ended well: its prompt tokens, first-token time and gaps."""
    tokens_per_s: float
    stolen_share: float
    """Of the cores' time, by the host of a virtual machine."""

    @property
    def disturbed(self) -> bool:
        return self.stolen_share > MOST_STOLEN_SHARE

    def attainment(self, judge: Judge) -> float:
        return sum(judge.verdict(*request) == "good" for request in self.served) / self.requests

    def sustained(self, judge: Judge) -> bool:
        """By the simulator's rule: all are served, and enough are good, of the longest too."""
        if len(self.served) < self.requests:
            return False
        least = longest_from(prompt_tokens for prompt_tokens, _, _ in self.served)
        bad = [(request[0], judge.verdict(*request) != "good") for request in self.served]
        longest = [is_bad for prompt_tokens, is_bad in bad if prompt_tokens >= least]
        return enough_are_good(len(bad), sum(b for _, b in bad), len(longest), sum(longest))

    def summary(self, judge: Judge) -> str:
        verdicts = Counter(judge.verdict(*request) for request in self.served)
        return (
            f"{self.attainment(judge):.1%} good, {verdicts['late']} late, "
            f"{verdicts['uneven']} uneven, {self.requests - len(self.served)} unserved"
        ) + f" (the host took {self.stolen_share:.0%} of the time)" * self.disturbed

    @property
    def worst_gap_s(self) -> float:
        return max(gap_s for _, _, gaps_s in self.served for gap_s in gaps_s)


def replay(url: str, model: str, workload: Workload) -> Replay:
    psutil.cpu_times_percent()
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as trace:
        trace.writelines(f"{json.dumps(row)}\n" for row in _rows(workload))
        trace.flush()
        with contextlib.redirect_stdout(io.StringIO()):
            result = serve.main(_arguments(url, model, workload, trace.name))
    columns = (result[name] for name in ("errors", "input_lens", "ttfts", "itls"))
    served = [(n, ttft, gaps) for error, n, ttft, gaps in zip(*columns, strict=True) if not error]
    stolen_share = psutil.cpu_times_percent().steal / 100
    return Replay(len(workload.requests), served, result["total_token_throughput"], stolen_share)


def _rows(workload: Workload) -> list[dict[str, object]]:
    renamed: dict[int, int] = {}
    rows: list[dict[str, object]] = []
    for request in workload.requests:
        spans = [renamed.setdefault(key, next(_span_ids)) for key in request.prefix_keys]
        while len(spans) * workload.span_tokens < request.prompt_tokens:
            spans.append(next(_span_ids))
        rows.append(
            {
                "timestamp": request.arrival_ms / 1000,
                "input_length": request.prompt_tokens,
                "output_length": request.output_tokens,
                "hash_ids": spans,
            }
        )
    return rows


def _arguments(url: str, model: str, workload: Workload, trace: str) -> argparse.Namespace:
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    return parser.parse_args(
        [
            *("--base-url", url, "--model", model, "--temperature", "0"),
            *("--dataset-name", "timed_trace", "--dataset-path", trace),
            *("--timed-trace-chunk-hash-size", str(workload.span_tokens)),
            *("--num-prompts", str(len(workload.requests)), "--save-detailed", "--disable-tqdm"),
        ]
    )
