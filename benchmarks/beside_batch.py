"""What chat gets from one replica that `paceline batch` keeps full: real model, default flags."""

import asyncio
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import servers
from benchmarks.harness.client import ClientStream, connect
from benchmarks.harness.results import Case, Results
from scheduler.step_time import StepTime
from scheduler.targets import Targets

JOB_LINES, JOB_PROMPT_TOKENS, JOB_OUTPUT_TOKENS = 2000, 200, 50
STREAM_TOKENS, CHAT_PROMPT_TOKENS = 400, 20


def _prompt(tokens: int) -> list[int]:
    return random.choices(range(1000, 40_000), k=tokens)


def _write_job(path: Path) -> None:
    with path.open("w") as file:
        for number in range(JOB_LINES):
            body = {"prompt": _prompt(JOB_PROMPT_TOKENS), "max_tokens": JOB_OUTPUT_TOKENS}
            line = {"custom_id": str(number), "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)


async def _chat(url: str) -> tuple[ClientStream, list[float]]:
    """One long stream, and the first-token times of short requests before it and beside it."""

    async def ask() -> float:
        await asyncio.sleep(1)
        return (await ClientStream(_prompt(CHAT_PROMPT_TOKENS), 2).run(session)).first_token_s

    async with connect(url) as session:
        firsts_s = [await ask() for _ in range(8)]
        stream = ClientStream(_prompt(CHAT_PROMPT_TOKENS), STREAM_TOKENS)
        streaming = asyncio.create_task(stream.run(session))
        while not streaming.done():
            firsts_s.append(await ask())
    return stream, firsts_s


def run() -> Results:
    with servers.paceline() as server, tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        _write_job(source)
        command = [servers.BIN / "paceline", "batch", source, "-o", output, "--url", server.url]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:  # type: ignore[arg-type]
            try:
                servers.wait_for(lambda: output.exists() and output.stat().st_size, what="the job")
                before = output.read_text().count("\n")
                stream, firsts_s = asyncio.run(_chat(server.url))
                answered, cluster = output.read_text().count("\n") - before, server.cluster()
            finally:
                job.kill()
    (replica,) = cluster["replicas"]
    due_ms = Targets().first_token_ms(StepTime(**replica["step_time"]), CHAT_PROMPT_TOKENS)
    gap_ms = 1000 * statistics.quantiles(stream.gaps_s, n=100)[-1]
    cases = {
        "gap-p99": Case(gap_ms, replica["gap_ms"], "ms", "measured", False),
        "first-token": Case(1000 * max(firsts_s), due_ms, "ms", "measured", False),
    }
    note = (
        f"The baselines are the targets. The worst gap was {1000 * max(stream.gaps_s):.0f} ms, and "
        f"the first token is the slowest of {len(firsts_s)}. The job answered {answered} lines "
        f"meanwhile, and ended with {cluster['admission']['queued_best_effort']} queued."
    )
    return Results(cases, [note])
