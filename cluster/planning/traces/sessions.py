"""Reads traces of sessions: a table of turns, a request log, or WEKA's files."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from cluster.planning.traces import weka
from cluster.planning.traces.cells import cell_text, parse_number, token_count
from cluster.planning.traces.collector import Served
from cluster.planning.traces.columns import Columns, find_columns, session_columns
from cluster.planning.traces.reader import rows_of
from cluster.planning.traces.rows import Row, TraceError, UnusableRowError, locate
from scheduler.simulation.sessions import Session, SessionWorkload, Turn

# A request log is taken for sessions if most of this many first lines continue one.
SAMPLED_LINES = 20_000
TOTALS = "total", "totals", "grand total", "sum"


class LoadedSessions(NamedTuple):
    workload: SessionWorkload
    notes: list[str]


class _Line(NamedTuple):
    """A turn as a file has it. A log gives times in place of its pause."""

    turn: Turn
    system_prompt: str
    system_tokens: int
    tenant: str
    times_ms: tuple[float, float] | None = None


def only_has_sessions(path: Path) -> bool:
    """Whether it has no times of arrival, and so cannot be replayed at a rate."""
    return path.is_dir() or any("pause" in session_columns(row.names) for row in _sample(path, 1))


def mostly_has_sessions(path: Path) -> bool:
    turns: Counter[object] = Counter()
    for lines, row in enumerate(_sample(path, SAMPLED_LINES), 1):
        if {"session", "total"} <= (columns := session_columns(row.names)).keys():
            turns[row.values[columns["session"]] or lines] += 1
    return bool(turns) and 2 * (turns.total() - len(turns)) > lines


def _sample(path: Path, rows: int) -> list[Row]:
    """Empty for a file that cannot be read, which its reader will then explain."""
    try:
        return list(itertools.islice(rows_of(path, []), rows))
    except TraceError:
        return []


def load_sessions(
    paths: Sequence[Path], served: Served, longest_pause_ms: float, first: int | None = None
) -> LoadedSessions:
    """Several gateways' logs may each have some turns of one session."""
    sessions: list[Session] = []
    lines: defaultdict[object, list[_Line]] = defaultdict(list)
    notes: list[str] = []
    for path in itertools.chain.from_iterable(map(_files, paths)):
        try:
            if (recorded := weka.sessions_in(path)) is not None:
                sessions += recorded
            else:
                _read_lines(path, served, first, lines, notes)
        except (TraceError, UnusableRowError) as error:
            raise TraceError(f"{path}: {error}.") from None
    if sessions:
        notes.append(weka.ASSUMPTIONS)
    prompts: dict[str, int] = {}
    whole = SessionWorkload(sessions + [_session(own, prompts) for own in lines.values()])
    kept = whole.cut(served.most_tokens, longest_pause_ms)
    if not kept.turns:
        raise TraceError(f"No session has a first turn within {served.bound}.")
    notes.insert(
        0, f"The trace has {len(whole.sessions):,} sessions, and {len(whole.turns):,} turns."
    )
    if lost := len(whole.turns) - len(kept.turns):
        notes.append(
            f"A session ends before its first turn over {served.bound}, which leaves out {lost:,} "
            f"turns ({lost / len(whole.turns):.0%}). --max-model-len sets that length."
        )
    if shortened := sum(turn.pause_ms > longest_pause_ms for turn in whole.turns):
        notes.append(
            f"{shortened:,} pauses are cut to {longest_pause_ms / 1000:g} s (--max-pause-s)."
        )
    return LoadedSessions(kept, notes)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := [file for file in sorted(path.glob("*.json")) if file.name[0] != "."]):
        raise TraceError(f"{path}: a folder must hold WEKA's .json files, and it has none.")
    return files


def _read_lines(
    path: Path,
    served: Served,
    first: int | None,
    lines: dict[object, list[_Line]],
    notes: list[str],
) -> None:
    layouts: dict[tuple[str, ...], tuple[Columns, dict[str, int]]] = {}
    read = left_out = 0
    for read, row in enumerate(itertools.islice(rows_of(path, []), first), 1):
        if row.fault and read == 1 and row.line == 1:
            continue  # `tail` may have cut the first line short.
        if row.fault:
            raise UnusableRowError(row.fault)
        if row.names not in layouts:
            layouts = {row.names: (find_columns(row), session_columns(row.names))}
        columns, own = layouts[row.names]
        cells = {role: row.values[n] for role, n in (columns.index | own).items()}
        cells = {role: value for role, value in cells.items() if value not in (None, "")}
        if "pause" in own and cell_text(cells.get("session", "")).lower() in TOTALS:
            notes.append(f"{path.name}: left out line {row.line}, which is a row of totals.")
        elif "pause" in own:
            _require(cells, row, "session", "pause", "shared tokens")
            lines[path, cell_text(cells["session"])].append(_line(cells, row))
        elif "total" not in own:
            raise TraceError(
                "it has no sessions. A table of them has the columns session, pause_ms, "
                "input_tokens, output_tokens and shared_tokens"
            )
        elif _was_served(cells, row, columns, served):
            lines[cells.get("session") or (path, read)].append(_logged(cells, row))
        else:
            left_out += 1
    if read == left_out:
        raise TraceError("it has no turn that was answered")
    if left_out:
        notes.append(
            f"{path.name}: left out {left_out:,} requests that failed or were for other models."
        )


def _require(cells: dict[str, Any], row: Row, *roles: str) -> None:
    for role in (*roles, "input length", "output length"):
        if role not in cells:
            raise UnusableRowError(f"line {row.line} has no {role}")


def _line(cells: dict[str, Any], row: Row) -> _Line:
    """A turn cannot be left out as a request can, since the next one builds on it."""
    prompt, output, shared, system = (
        token_count(cells.get(role, 0), row.line)
        for role in ("input length", "output length", "shared tokens", "system tokens")
    )
    pause_ms = _pause_ms(cells.get("pause", 0), row.line)
    if not prompt or shared > prompt:
        raise UnusableRowError(
            f"line {row.line} shares {shared:,} tokens of a prompt of {prompt:,}"
        )
    name, tenant = (cell_text(cells.get(role, "")) for role in ("system prompt", "tenant"))
    return _Line(
        Turn(pause_ms, prompt, max(output, 1), shared), name, system if name else 0, tenant
    )


def _pause_ms(value: object, line: int) -> float:
    """A spreadsheet may group its thousands, as it does a count's."""
    try:
        return token_count(value, line)
    except UnusableRowError:
        if (pause_ms := parse_number(cell_text(value))) is None or pause_ms < 0:
            raise UnusableRowError(f"{locate(line, str(value))} is not a pause in ms") from None
        return pause_ms


def _was_served(cells: dict[str, Any], row: Row, columns: Columns, served: Served) -> bool:
    for_others = columns.model is not None and str(row.values[columns.model]) in served.other_models
    lengths = (
        token_count(cells.get(f"{side} length", 0), row.line) for side in ("input", "output")
    )
    return all(lengths) and not for_others


def _logged(cells: dict[str, Any], row: Row) -> _Line:
    _require(cells, row, "time", "total")
    try:
        sent_ms = 1000 * datetime.fromisoformat(cell_text(cells["time"])).timestamp()
    except ValueError:
        raise UnusableRowError(
            f"{locate(row.line, str(cells['time']))} is not an ISO time"
        ) from None
    times_ms = sent_ms, sent_ms + _pause_ms(cells["total"], row.line)
    return _line(cells, row)._replace(times_ms=times_ms)


def _session(lines: list[_Line], prompts: dict[str, int]) -> Session:
    lines = sorted(lines, key=lambda line: line.times_ms or ())
    # A log learns of a system prompt only once a second session has sent it.
    system = next((line for line in reversed(lines) if line.system_tokens), lines[0])
    number = prompts.setdefault(system.system_prompt, len(prompts) + 1)
    return Session(list(_turns(lines)), number, system.system_tokens, lines[0].tenant)


def _turns(lines: list[_Line]) -> Iterator[Turn]:
    yield lines[0].turn._replace(shared_tokens=0)
    for before, line in itertools.pairwise(lines):
        if line.times_ms and before.times_ms:
            yield line.turn._replace(pause_ms=max(line.times_ms[0] - before.times_ms[1], 0))
        else:
            yield line.turn
