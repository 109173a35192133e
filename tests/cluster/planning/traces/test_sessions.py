import json
import os
from pathlib import Path

import pytest

from cluster.planning.traces.collector import Served
from cluster.planning.traces.reader import TraceError
from cluster.planning.traces.sessions import load_sessions, mostly_has_sessions, only_has_sessions
from scheduler.simulation.sessions import Turn

TABLE = """session,pause_ms,input_tokens,output_tokens,shared_tokens,system_prompt,system_tokens
a,0,12000,100,0,tools,1500
b,0,3000,10,0,tools,1500
a,12500,13000,200,11900,tools,1500
"""
TURNS = [[Turn(0, 12_000, 100, 0), Turn(12_500, 13_000, 200, 11_900)], [Turn(0, 3000, 10, 0)]]


def load(*paths):
    return load_sessions(paths, Served(), 300_000).workload.sessions


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace(",", ";").replace("12500", "12.500").replace("13000", "13.001").encode(),
        TABLE.replace("pause_ms", "Pause (ms)").replace("12500", "12500.0").encode(),
        f"{TABLE}Total,12500,28000,310,11900,,4500".encode(),
    ],
    ids=["plain", "windows", "unicode text", "german", "by hand", "with totals"],
)
def test_a_table_gives_its_sessions_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "turns.csv").write_bytes(saved)
    a, b = load(path)
    assert only_has_sessions(path) and b.turns == TURNS[1]
    assert [turn._replace(prompt_tokens=turn.prompt_tokens // 2 * 2) for turn in a.turns] == TURNS[
        0
    ]
    assert (a.system_prompt, a.system_tokens) == (b.system_prompt, 1500)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("12500", "soon"), "line 4: 'soon' is not a pause"),
        (TABLE.replace("11900", "14000"), "line 4 shares 14,000 tokens of a prompt of 13,000"),
        (TABLE.replace("b,0", ",0"), "line 3 has no session"),
        ("time,input_tokens,output_tokens\n0,1,1\n", "it has no sessions"),
    ],
)
def test_a_turn_that_cannot_be_read_stops_the_command_with_its_line(tmp_path, text, message):
    (path := tmp_path / "turns.csv").write_text(text)
    with pytest.raises(TraceError, match=message):
        load(path)


def logged(second, total_ms, prompt, output, shared=0, session="a"):
    lengths = {"prompt_tokens": prompt, "completion_tokens": output, "shared_tokens": shared}
    times = {"timestamp": f"2026-12-30T10:00:{second:06.3f}Z", "total_ms": total_ms}
    return json.dumps({"version": 1, "session": session, **times, **lengths}) + "\n"


def test_two_gateways_logs_give_one_session_with_the_pauses_between_its_answers(tmp_path):
    (one := tmp_path / "one").write_text(logged(16, 900, 13_000, 200, 11_900) + logged(1, 5, 9, 0))
    (two := tmp_path / "two").write_text(
        logged(1, 2500, 12_000, 100) + logged(2, 9, 3000, 10, 0, None)
    )
    assert [session.turns for session in load(one, two)] == TURNS


@pytest.mark.parametrize(("names", "expected"), [("aaab", True), ("abcc", False)])
def test_a_log_is_of_sessions_if_most_requests_continue_one(tmp_path, names, expected):
    lines = [logged(1, 1, 9, 9, session=name) for name in names + names[2]]
    (path := tmp_path / "log").write_text("".join(lines))
    assert mostly_has_sessions(path) == expected and not only_has_sessions(path)


@pytest.mark.skipif(not os.environ.get("PACELINE_TRACES"), reason="needs the public traces")
def test_weka_s_files_give_the_turns_of_the_table_that_was_made_from_them():
    folder = Path(os.environ["PACELINE_TRACES"])
    recorded, table = load(folder / "weka_sample"), load(folder / "agent_sessions.csv.gz")
    lengths = {tuple(turn[1:] for turn in session.turns) for session in table}
    assert len(recorded) == 6 + 2
    assert sum(tuple(turn[1:] for turn in session.turns) in lengths for session in recorded) >= 5
