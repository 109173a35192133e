"""Reads a file of WEKA's kv-cache-tester, which holds one coding agent's session."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from cluster.planning.traces.rows import TraceError
from cluster.planning.traces.text import read_pieces
from scheduler.simulation.sessions import Session, Turn

ASSUMPTIONS = (
    "In WEKA's files, each sub-agent is replayed as a session of its own, and sessions whose tool "
    "definitions have the same length are assumed to share them."
)
_START = re.compile(r'\s*\{.*?"(block_size|hash_id_scope)"\s*:', re.S)


class _Entry(msgspec.Struct, rename={"input": "in"}):
    """A session, one of its requests, or a sub-agent's session."""

    t: float = 0.0
    input: int = 0
    out: int = 0
    hash_ids: list[int] = []
    api_time: float | None = None
    think_time: float | None = None
    requests: "list[_Entry] | None" = None
    tool_tokens: int = 0
    block_size: int = 0


def sessions_in(path: Path) -> list[Session] | None:
    """None if it is another kind of file."""
    pieces = read_pieces(path)
    head = next(pieces) + next(pieces, "")
    if not _START.match(head) or '"requests"' not in head:
        return None
    try:
        whole = msgspec.json.decode(head + "".join(pieces), type=_Entry)
    except msgspec.DecodeError as error:
        raise TraceError(f"it is not a whole session in WEKA's form ({error})") from None
    return [session for session in _sessions(whole, whole.block_size) if session.turns]


def _sessions(entry: _Entry, block_tokens: int) -> Iterator[Session]:
    turns, before = [], None
    for request in entry.requests or ():
        if request.requests is not None:
            yield from _sessions(request, block_tokens)
        elif request.input > 0:
            turns.append(_turn(request, before, block_tokens))
            before = request
    # A table's system prompts are numbered from 1.
    yield Session(turns, -entry.tool_tokens, entry.tool_tokens)


def _turn(request: _Entry, before: _Entry | None, block_tokens: int) -> Turn:
    if before is None:
        return Turn(0.0, request.input, max(request.out, 1))
    pause_s = request.think_time
    if pause_s is None:
        pause_s = request.t - before.t - (before.api_time or 0)
    pairs = enumerate(zip(request.hash_ids, before.hash_ids, strict=False))
    both = min(len(request.hash_ids), len(before.hash_ids))
    blocks = next((n for n, (ours, theirs) in pairs if ours != theirs), both)
    shared = min(blocks * block_tokens, request.input)
    return Turn(1000 * max(pause_s, 0), request.input, max(request.out, 1), shared)
