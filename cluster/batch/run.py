"""Keeps a bounded number of a batch's requests open, and shows the progress."""

import asyncio
import resource
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import aiohttp
from rich import progress
from rich.console import Console

from cluster import status
from cluster.batch.answers import Answers
from cluster.batch.client import BatchClient
from cluster.batch.lines import BadLineError, BatchError, BatchRequest, Line, parse, read_lines
from scheduler.targets import FLEX_CLASS

REQUESTS_PER_REPLICA, MOST_REQUESTS = 256, 4096
MOST_OPEN_BYTES = 128 * 2**20
# File descriptors for everything but the requests' sockets.
SPARE_FILES = 64


def run_batch(
    source: Path, output: Path, url: str, api_key: str | None, concurrency: int | None
) -> None:
    next(read_lines(source), None)  # A mistyped file is reported before anything else is tried.
    cluster = status.fetch(url, api_key)
    if "classes" not in cluster:
        raise BatchError("This cluster has no best-effort classes. Upgrade it.")
    own = [name for name, targets in cluster["classes"].items() if targets["best_effort"]]
    usual = min(REQUESTS_PER_REPLICA * max(len(cluster["replicas"]), 1), MOST_REQUESTS)
    most_requests = _allow_sockets(concurrency or usual)

    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with Answers(output, read_lines(source)) as answers:
        if answers.answered:
            console.print(f"{answers.answered:,} of {answers.total:,} lines are already answered.")
        with progress.Progress(*columns, console=console) as bar:
            task = bar.add_task("", total=answers.total, completed=answers.answered)
            batch = _Batch(answers, lambda: bar.update(task, completed=answers.answered))
            classes = list(dict.fromkeys([FLEX_CLASS, *own]))
            asyncio.run(batch.run(source, status.base_url(url), api_key, classes, most_requests))
    console.print(f"{output} answers {answers.answered:,} lines, {answers.errors:,} with an error.")


def _allow_sockets(wanted: int) -> int:
    """Raises this process's limit on open files, and returns how many sockets it may then have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(wanted + SPARE_FILES, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return max(min(wanted, limit - SPARE_FILES), 1)


class _Batch:
    def __init__(self, answers: Answers, on_answer: Callable[[], None]) -> None:
        self._answers = answers
        self._on_answer = on_answer
        self._open_requests = self._open_bytes = 0
        self._one_ended = asyncio.Event()

    async def run(
        self, source: Path, url: str, api_key: str | None, classes: Sequence[str], most: int
    ) -> None:
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else {},
            connector=aiohttp.TCPConnector(limit=0),
            # A best-effort request may wait for hours. Only connecting has a limit.
            timeout=aiohttp.ClientTimeout(sock_connect=30),
        ) as session:
            client = BatchClient(session, url)
            await client.choose_class(classes)
            try:
                async with asyncio.TaskGroup() as tasks:
                    for line_id, request in self._unanswered(read_lines(source)):
                        self._open_requests += 1
                        self._open_bytes += len(request.body)
                        tasks.create_task(self._ask(client, line_id, request))
                        while self._open_requests >= most or self._open_bytes >= MOST_OPEN_BYTES:
                            self._one_ended.clear()
                            await self._one_ended.wait()
            except* BatchError as errors:
                raise errors.exceptions[0] from None

    def _unanswered(self, lines: Iterator[Line]) -> Iterator[tuple[str, BatchRequest]]:
        """Answers the bad lines itself."""
        for line in lines:
            try:
                request = parse(line)
                if not self._answers.is_first_use(request.custom_id):
                    raise BadLineError("An earlier line has its `custom_id`.", request.custom_id)
            except BadLineError as fault:
                if self._answers.lacks(line):
                    error = {"code": "invalid_line", "message": f"Line {line.number}: {fault}"}
                    self._answers.write(line.id, fault.custom_id, None, error)
                    self._on_answer()
            else:
                if self._answers.lacks(line):
                    yield line.id, request

    async def _ask(self, client: BatchClient, line_id: str, request: BatchRequest) -> None:
        code, body = await client.send(request)
        response, error = {"status_code": code, "request_id": body.get("id"), "body": body}, None
        if code != 200:
            detail = body.get("error")
            message = detail.get("message") if isinstance(detail, dict) else detail
            error = {"code": f"http_{code}", "message": message}
        self._answers.write(line_id, request.custom_id, response, error)
        self._on_answer()
        self._open_requests -= 1
        self._open_bytes -= len(request.body)
        self._one_ended.set()
