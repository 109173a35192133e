import gzip
import json

import pytest

from cluster.planning.traces.reader import TraceError, read_trace

EXPECTED = [(0, 374, 44), (1500, 1200, 109), (61_000, 12, 1)]
PLAIN = "time,input,output\n0,374,44\n1.5,1200,109\n61,12,1\n"


def with_times(*times, header="timestamp"):
    rows = (f"{time};{i};{o}" for time, (_, i, o) in zip(times, EXPECTED, strict=True))
    return "\n".join([f"{header};ContextTokens;GeneratedTokens", *rows])


def mooncake(*rows):
    names = "timestamp", "input_length", "output_length", "hash_ids"
    return "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)


def read(tmp_path, content, name="trace", **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path, **options)


FORMS = {
    "plain": PLAIN,
    "tabs and CRLF": PLAIN.replace(",", "\t").replace("\n", "\r\n"),
    "spaces": PLAIN.replace(",", "   "),
    "semicolons and decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "UTF-8 mark": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode(), mtime=0),
    "title and empty rows": "Café log, March\n\n".encode("cp1252") + PLAIN.encode() + b",,\n\n",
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
    "fenced, with a comment": "```\n// log\n" + mooncake(*((*r, []) for r in EXPECTED)) + "\n```",
    "JSON array": json.dumps(
        [{"t": ms / 1000, "isl": i, "osl": o} for ms, i, o in EXPECTED], indent=2
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_requests_are_read_however_they_were_saved(tmp_path, form):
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
        (mooncake((0, 1, 1, [])) + '\n{"timestamp": 5,', "line 2 is not JSON"),
        (b"PK\x03\x04workbook", "save it as CSV"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(TraceError, match=cause):
        read(tmp_path, content)


def test_a_given_time_unit_wins(tmp_path):
    assert read(tmp_path, PLAIN, time_unit="ms").workload.duration_ms == 61


def test_empty_and_oversized_requests_are_dropped_and_counted(tmp_path):
    trace = read(tmp_path, PLAIN + "62,0,5\n63,5,0\n64,131072,1\n65,1,1\n", first=6)
    assert (len(trace.workload.requests), trace.dropped) == (3, 3)


def test_prefix_keys_cover_full_spans_and_match_only_after_equal_prefixes(tmp_path):
    content = mooncake((0, 1100, 1, [0, 1, 2]), (1, 1024, 1, [0, 1]), (2, 1024, 1, [5, 1]))
    a, b, c = (r.prefix_keys for r in read(tmp_path, content).workload.requests)
    elsewhere = read(tmp_path, content, name="other").workload.requests[0].prefix_keys
    assert a == b
    assert len({*a, *c, *elsewhere}) == 6
