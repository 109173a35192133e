import gzip
import json
import tracemalloc

import pytest

from cluster.planning.traces import text
from cluster.planning.traces.collector import Served
from cluster.planning.traces.reader import TraceError, read_trace
from tests.cluster.planning.traces.support import jsonl, mooncake, read, said, write

EXPECTED = [(0, 374, 44), (1500, 1200, 109), (61_000, 12, 1)]
PLAIN = "time,input,output\n0,374,44\n1.5,1200,109\n61,12,1\n"


def with_times(*times, header="timestamp"):
    rows = (f"{time};{i};{o}" for time, (_, i, o) in zip(times, EXPECTED, strict=True))
    return "\n".join([f"{header};ContextTokens;GeneratedTokens", *rows])


FORMS = {
    "plain": PLAIN,
    "tabs and CRLF": PLAIN.replace(",", "\t").replace("\n", "\r\n"),
    "spaces": PLAIN.replace(",", "   "),
    "semicolons and decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "UTF-8 mark": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode(), mtime=0),
    "title and empty rows": "Café log, March\n\n".encode("cp1252") + PLAIN.encode() + b",,\n\n",
    "UTF-16, big-endian": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "old Mac line ends": PLAIN.replace("\n", "\r"),
    "Windows-1252 in a unit and a number": "time (µs);in;out\n0;374;44\n1500000;1\xa0200;109\n"
    "61000000;12;1".encode("cp1252"),
    "the prompt's text beside its length": "time,prompt,prompt_tokens,output\n"
    '0,"Fix:\n```\nx\n```",374,44\n1.5,Go on,1200,109\n61,7,12,1',
    "JSON in a wrapper": json.dumps(
        {"data": [{"time_ms": ms, "isl": i, "osl": o} for ms, i, o in EXPECTED]}
    ),
    "full-width digits": PLAIN.replace("1.5", "\uff11\uff0e\uff15"),
    "grouped thousands": PLAIN.replace("1200", '"1,200"'),
    "other names, order and case": "ID,Output Tokens,PROMPT_LEN,Arrival (ms)\n"
    "c,1,12,61000\na,44,374,0\nb,109,1200.0,1500",
    "azure": with_times(
        "2023-11-16 18:15:46.0000000", "2023-11-16 18:15:47.5000000", "2023-11-16 18:16:47.0"
    ),
    "time zones": with_times(
        "2024-01-01T00:00:00Z", "2024-01-01T01:00:01.5+01:00", "2023-12-31T19:01:01-05:00"
    ),
    "day first": with_times("31.01.2024 23:59:00", "31.01.2024 23:59:01.5", "01.02.2024 00:00:01"),
    "month first": with_times("1/31/24 11:59:00 PM", "1/31/24 11:59:01.5 PM", "2/1/24 12:00:01 AM"),
    "times of day": with_times("9:00:00", "9:00:01.5", "9:01:01"),
    "unix milliseconds": with_times(1700000000000, 1700000001500, 1700000061000),
    "mooncake": mooncake(*((*row, [7]) for row in EXPECTED)),
    "fenced, with a comment": "```\n// log\n" + mooncake(*((*r, []) for r in EXPECTED)) + "```",
    "JSON array": json.dumps(
        [{"t": ms / 1000, "isl": i, "osl": o} for ms, i, o in EXPECTED], indent=2
    ),
}


@pytest.mark.parametrize("read_bytes", [37, text.READ_BYTES])
@pytest.mark.parametrize("form", FORMS)
def test_the_same_requests_are_read_however_they_were_saved(
    tmp_path, monkeypatch, form, read_bytes
):
    monkeypatch.setattr(text, "READ_BYTES", read_bytes)
    assert [r[:3] for r in read(tmp_path, FORMS[form]).workload.requests] == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("time,input,output\n", "no requests"),
        ("0,374,44\n1,2,3", "no header names a time"),
        ("time,prompt_tokens,input,output\n0,1,1,1", "both 'prompt_tokens' and 'input'"),
        (PLAIN + "70,5", "line 5 has no output length"),
        (PLAIN + "70,1,200,5", "line 5 has more cells"),
        (PLAIN + "70,many,5", "line 5: 'many' is not a number of tokens"),
        (PLAIN + "70,-3,5", "'-3' is not a number of tokens"),
        (PLAIN + "nan,3,5", "'nan' is not a number"),
        (with_times("1/2/24 1:00", "1/2/24 2:00", "2/2/24 1:00"), "day/month or month/day"),
        (with_times(0, "1,500", "2,250"), "decimal or a thousands comma"),
        (with_times(45246.1, 45246.2, 45246.3), "spreadsheet's day number"),
        (with_times("23:59:00", "23:59:30", "00:00:10"), "next day"),
        (with_times("soon", "later", "never"), "'soon' is not a time"),
        (mooncake((0, 1, 1, [])) + '{"timestamp": 5,', "line 2 is not JSON"),
        ('time,input,output,note\n0,1,1,"a\n1,1,1,b\n', "line 2 opens a quote"),
        ('[{"t": 0, "isl": 1, "osl": 1},\n{"t": x}, {"t": 2}]', "line 2 is not JSON"),
        (jsonl([{"time_s": 0, "in": 1, "out": 1}, {"time_ms": 9, "in": 1, "out": 1}]), "units"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-9], "cannot be read"),
        (PLAIN.encode("utf-32"), "not text in a known encoding"),
        (b"PK\x03\x04workbook", "save it as CSV"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(TraceError, match=cause):
        read(tmp_path, content)


def test_a_given_time_unit_wins(tmp_path):
    assert read(tmp_path, PLAIN, time_unit="ms").workload.duration_ms == 61


def test_empty_and_oversized_requests_are_dropped_and_counted(tmp_path):
    trace = read(
        tmp_path, PLAIN + "62,0,5\n63,5,0\n64,131072,1\n65,1,1\n", first=6, served=Served(131_072)
    )
    assert (len(trace.workload.requests), trace.dropped) == (3, 3)
    assert "1 request (25.0%) longer than the model's context of 131,072 tokens" in said(trace)


def test_with_no_context_only_a_length_that_no_model_takes_is_dropped(tmp_path):
    trace = read(tmp_path, PLAIN + "62,900000,5\n63,99999999999,5\n")
    assert trace.workload.requests[-1].prompt_tokens == 900_000
    assert "longer than 16,777,216 tokens" in said(trace)


def test_a_unit_that_the_file_does_not_prove_is_called_an_assumption(tmp_path):
    assert "s is assumed (--time-unit" in said(read(tmp_path, PLAIN))
    assert not read(tmp_path, PLAIN.replace("time", "time_s")).notes


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        ("{},5,5", "7,many,5", "line 4: 'many' is not a number of tokens"),
        ("{},5,5", "#N/A,5,5", "line 4: '#N/A' is not a number"),
        ("{},5,5", "7,5", "line 4 has no output length"),
        ("{},5,5", "7,5,5,5", "line 4 has more cells"),
        ("{},5,5", "soon,5,5", "line 4: 'soon' is not a number"),
        ("17000000{:02},5,5", "0,5,5", "line 4: '0' is not a Unix time in s"),
        ('{{"t": {}, "in": 5, "out": 5}}', '{"t": 7, "in": 5, "ou', "line 4 is not JSON"),
        ('{{"t": {}, "in": 5, "out": 5}}', '{"t": 7, "in":', "line 4 is not JSON"),
        ('{{"t": {}, "in": 5, "out": 5}}', "INFO restarted", "line 4 is not a JSON object"),
    ],
)
def test_a_few_unusable_rows_are_left_out_and_many_stop_it(tmp_path, good, bad, cause):
    def content(bad_rows):
        rows = [good.format(n) for n in range(100)]
        for n in range(bad_rows):
            rows.insert(2 + 2 * n, bad)
        return "\r\n".join(["# log" if bad.startswith(("{", "I")) else "t,in,out", *rows])

    trace = read(tmp_path, content(5))
    assert (len(trace.workload.requests), trace.workload.duration_ms) == (100, 99_000)
    assert f"left out 5 unusable rows. The first: {cause}" in said(trace)
    with pytest.raises(TraceError, match=f"6 of 106 rows.*{cause}"):
        read(tmp_path, content(6))


OBJECT = '{"time": 1.5, "input": 374, "output": 44}'
LARGE_FILES = {
    "CSV": lambda: ("time,input,output\n" + "1.5,374,44\n" * 1_400_000).encode(),
    "JSONL": lambda: f"{OBJECT}\n".encode() * 500_000,
    "gzip": lambda: gzip.compress(f"{OBJECT}\n".encode() * 500_000, 1),
    "JSON array on one line": lambda: f"[{', '.join([OBJECT] * 500_000)}]".encode(),
}


@pytest.mark.parametrize("form", LARGE_FILES)
def test_the_first_rows_of_a_large_file_take_little_memory(tmp_path, form):
    path = write(tmp_path, LARGE_FILES[form]())
    tracemalloc.start()
    try:
        assert len(read_trace(path, first=100).workload.requests) == 100
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10 * 2**20
