"""Goes through a batch's unanswered lines, round after round, until the output answers them all."""

import asyncio
import resource
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec
from rich import progress
from rich.console import Console

from cluster import status
from cluster.batch import client
from cluster.batch.answers import INVALID_LINE, Answer, Answers, Error, Response
from cluster.batch.client import BatchClient, BusyError
from cluster.batch.ledger import Ledger
from cluster.batch.lines import BatchError, Line
from cluster.batch.requests import BadLineError, BatchRequest, Post, TryLaterError, encode
from scheduler.targets import FLEX_CLASS

REQUESTS_PER_REPLICA, MOST_REQUESTS = 256, 4096
MOST_OPEN_BYTES = 128 * 2**20
# File descriptors for everything but the requests' sockets.
SPARE_FILES = 64


def run_batch(
    source: Path, output: Path, url: str, api_key: str | None, concurrency: int | None
) -> None:
    """Returns only once the output, read back from the disk, answers every line of the input."""
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    try:
        with (
            closing(Ledger(source)) as ledger,
            closing(Answers(output, ledger, console.print)) as answers,
        ):
            _run(ledger, answers, console, status.base_url(url), api_key, concurrency)
    except sqlite3.OperationalError as error:
        raise BatchError(
            f"Cannot keep the index of the input: {error}. Set TMPDIR to a folder with room."
        ) from None
    console.print(f"{output} answers {ledger.total:,} lines, {answers.failures:,} with an error.")
    if answers.first_failure is not None:
        console.print(f"The first error: {answers.first_failure.cause}")


def _run(
    ledger: Ledger,
    answers: Answers,
    console: Console,
    url: str,
    api_key: str | None,
    concurrency: int | None,
) -> None:
    cluster = status.fetch(url, api_key)
    if "classes" not in cluster:
        raise BatchError("This cluster has no best-effort classes. Upgrade it.")
    own = [name for name, targets in cluster["classes"].items() if targets["best_effort"]]
    classes = list(dict.fromkeys([FLEX_CLASS, *own]))
    cluster_client = BatchClient(url, api_key, classes, console.print)
    usual = min(REQUESTS_PER_REPLICA * max(len(cluster["replicas"]), 1), MOST_REQUESTS)
    most_requests = _allow_sockets(concurrency or usual)

    answers.read()
    if ledger.answered:
        console.print(f"{ledger.answered:,} of {ledger.total:,} lines are already answered.")
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console) as bar:
        task = bar.add_task("", total=ledger.total, completed=ledger.answered)
        pauses, progressed_s, said = client.pauses_s(), time.monotonic(), ""
        while True:
            before = ledger.answered
            this_round = _Round(
                ledger, answers, lambda: bar.update(task, completed=ledger.answered)
            )
            asyncio.run(this_round.run(cluster_client, most_requests))
            ledger.require_same_input()
            answers.read()
            if not (left := ledger.total - ledger.answered):
                return
            # A round may wait for hours, so the time without progress starts at a round's end.
            if ledger.answered > before or this_round.was_busy or not said:
                pauses, progressed_s = client.pauses_s(), time.monotonic()
            news = f"{left:,} of {ledger.total:,} lines have no answer yet. {this_round.setback}"
            if time.monotonic() - progressed_s > client.GIVE_UP_S:
                raise BatchError(f"{news}\nRun the same command again to carry on.")
            if news != said:
                console.print(f"{news}\nTrying again.")
            said = news
            time.sleep(next(pauses))


def _allow_sockets(wanted: int) -> int:
    """Raises this process's limit on open files, and returns how many sockets it may then have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(wanted + SPARE_FILES, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return max(min(wanted, limit - SPARE_FILES), 1)


class _Round:
    """Asks once for each unanswered line, with a bounded number of requests and bytes open."""

    def __init__(self, ledger: Ledger, answers: Answers, on_answer: Callable[[], None]) -> None:
        self.setback = ""
        """Why a line was left for the next round, if one was."""
        self.was_busy = False
        self._ledger, self._answers, self._on_answer = ledger, answers, on_answer
        self._open_requests = self._open_bytes = 0
        self._one_ended = asyncio.Event()

    async def run(self, sender: BatchClient, most: int) -> None:
        try:
            async with sender.connected(), asyncio.TaskGroup() as tasks:
                for line, request in self._ledger.unanswered():
                    if isinstance(request, BadLineError):
                        self._fail(line, request.custom_id, INVALID_LINE, request)
                    elif post := await self._encode(line, request):
                        self._open_requests += 1
                        self._open_bytes += len(post.body)
                        tasks.create_task(self._ask(sender, line.id, request.custom_id, post))
                    while self._open_requests >= most or self._open_bytes >= MOST_OPEN_BYTES:
                        self._one_ended.clear()
                        await self._one_ended.wait()
        except* (BatchError, sqlite3.OperationalError) as errors:
            raise errors.exceptions[0] from None

    async def _encode(self, line: Line, request: BatchRequest) -> Post | None:
        try:
            return await encode(request)
        except BadLineError as fault:
            self._fail(line, request.custom_id, "invalid_file", fault)
        except TryLaterError as setback:
            self._leave(request.custom_id, setback)
        return None

    async def _ask(self, sender: BatchClient, line_id: str, custom_id: str, post: Post) -> None:
        try:
            code, body = await sender.send(post)
        except TryLaterError as setback:
            self._leave(custom_id, setback)
        else:
            raw = msgspec.Raw(msgspec.json.encode(body))
            self._write(Answer(line_id, custom_id, Response(code, body.get("id") or line_id, raw)))
        self._open_requests -= 1
        self._open_bytes -= len(post.body)
        self._one_ended.set()

    def _leave(self, custom_id: str, setback: TryLaterError) -> None:
        self.setback = self.setback or f"One is {custom_id!r}. {setback}"
        self.was_busy |= isinstance(setback, BusyError)

    def _fail(self, line: Line, custom_id: str | None, code: str, fault: BadLineError) -> None:
        self._write(Answer(line.id, custom_id, error=Error(code, f"Line {line.number}: {fault}")))

    def _write(self, answer: Answer) -> None:
        self._answers.write(answer)
        self._on_answer()
