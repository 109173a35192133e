"""Traces with hash ids: their block size, their unit of time, and what their requests share."""

import json
import os
import random
import re
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from cluster.planning.simulate import simulate
from cluster.planning.traces.loading import load_traces
from cluster.planning.traces.reader import TraceError
from scheduler.simulation.cache import Cache, Holding
from tests.cluster.planning.traces.support import jsonl, mooncake, read, said, write


def branching(block, *, partial=True, gap=250, rows=40):
    """Rows that each continue part of an earlier prompt, and the tokens that they share with it."""
    rng, made, shared_tokens = random.Random(block), [], []
    for n in range(rows):
        tokens = rng.choice([block * rng.randint(2, 40), rng.randint(2 * block, 40 * block)])
        _, earlier_tokens, _, earlier = rng.choice(made) if made else (0, 0, 0, [])
        shared = rng.randint(0, min(earlier_tokens, tokens) // block)
        count = -(-tokens // block) if partial else tokens // block
        made.append(
            (n * gap, tokens, 2, [*earlier[:shared], *range(100 * n + shared, 100 * n + count)])
        )
        shared_tokens.append(shared * block)
    return made, shared_tokens


def reused_tokens(workload):
    """What each request finds in an endless cache of 16-token blocks."""
    cache, reused = Cache(10**6, 16, workload.span_tokens), []
    for request in workload.requests:
        reused.append(cache.find(request.prefix_keys, request.prompt_tokens, Holding())[1])
        cache.publish(request.prefix_keys, request.prompt_tokens, Holding())
    return reused


def whole_blocks(rows, shared_tokens):
    return [min(n, row[1] - 1) // 16 * 16 for row, n in zip(rows, shared_tokens, strict=True)]


@pytest.mark.parametrize("partial", [True, False], ids=["partial blocks", "whole blocks"])
@pytest.mark.parametrize("block", [1, 8, 16, 24, 64, 100, 512])
def test_the_rows_give_the_block_size_and_the_sharing(tmp_path, block, partial):
    rows, shared_tokens = branching(block, partial=partial)
    trace = read(tmp_path, mooncake(*rows))
    assert re.search(f"a hash id is (assumed to be )?{block} tokens", said(trace))
    # Where an id covers the prompt's last token, the whole id is computed again.
    usable = [min(n, (r[1] - 1) // block * block) for r, n in zip(rows, shared_tokens, strict=True)]
    assert reused_tokens(trace.workload) == whole_blocks(rows, usable)


def test_short_blocks_with_times_in_seconds(tmp_path):
    rows = [(n / 4, 1600, 9, [*range(5), *range(100 * n + 5, 100 * n + 100)]) for n in range(9)]
    workload = read(tmp_path, mooncake(*rows)).workload
    assert workload.duration_ms == 2000
    assert reused_tokens(workload) == [0] + [80] * 8
    # The simulator's work goes with the runs of blocks, not with the 100 ids.
    assert {len(set(request.prefix_keys)) for request in workload.requests} == {6}


@pytest.mark.parametrize(
    ("block", "gap", "unit"),
    [(512, 250, "ms"), (512, 0.25, "s"), (16, 0.01, "s"), (16, 250, "ms"), (64, 1, "s")],
)
def test_the_layout_or_the_rate_gives_the_unit_of_time(tmp_path, block, gap, unit):
    trace = read(tmp_path, mooncake(*branching(block, gap=gap)[0]))
    assert trace.time_unit == unit
    assert f"{unit} is assumed" in said(trace)


@pytest.mark.parametrize(("block", "gap"), [(512, 1), (64, 10), (16, 250.5), (512, 10.5)])
def test_times_that_could_be_seconds_or_milliseconds_stop_it(tmp_path, block, gap):
    content = mooncake(*branching(block, gap=gap)[0])
    with pytest.raises(TraceError, match=r"in seconds and .* in milliseconds.*--time-unit"):
        read(tmp_path, content)
    assert read(tmp_path, content, time_unit="ms").workload.duration_ms == 39 * gap


ONE_ID = mooncake((0, 300, 1, [1]), (500, 310, 1, [1]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (ONE_ID, "156 to 311 or more tokens"),
        (mooncake(*[(t, 1000, 1, [*range(10)]) for t in (0, 500)]), "91 to 111 tokens"),
        (mooncake((0, 900, 1, [1, 2]), (500, 9000, 1, [1, 2])), "no one block size"),
    ],
)
def test_a_block_size_that_the_rows_leave_open_needs_the_option(tmp_path, content, cause):
    with pytest.raises(TraceError, match=f"{cause}.*--hash-block"):
        read(tmp_path, content)
    assert reused_tokens(read(tmp_path, content, hash_block=96).workload)[1] >= 96


def test_a_damaged_row_does_not_change_the_block_size(tmp_path):
    rows = [*branching(64)[0], (10_000, 9000, 1, [5])]
    assert read(tmp_path, mooncake(*rows)).workload.span_tokens == 64


def test_the_option_wins_over_the_rows_but_says_that_they_disagree(tmp_path):
    trace = read(tmp_path, mooncake(*branching(16)[0]), hash_block=32)
    assert trace.workload.span_tokens == 32
    assert "although the rows suggest 16" in said(trace)


def test_in_a_blend_the_option_is_for_the_traces_that_need_it(tmp_path):
    long = write(tmp_path, mooncake((0, 1100, 1, [1, 2, 3]), (900, 1101, 1, [1, 4, 5])), "long")
    workload, _ = load_traces([long, write(tmp_path, ONE_ID)], hash_block=200)
    prompts = [request.prompt_tokens for request in workload.requests]
    reused = dict(zip(prompts, reused_tokens(workload), strict=True))
    assert reused == {1100: 0, 1101: 512, 300: 0, 310: 192}


def test_hash_ids_win_over_a_cached_tokens_column(tmp_path):
    row = {"input": 1024, "output": 1, "hash_ids": [1, 2], "cached_tokens": 512}
    trace = read(tmp_path, jsonl(row | {"time_s": t} for t in (0, 1)))
    assert [request.cached_tokens for request in trace.workload.requests] == [0, 0]
    assert "cached tokens are ignored" in said(trace)


def test_prefix_keys_cover_full_spans_and_match_only_after_equal_prefixes(tmp_path):
    content = mooncake((0, 1100, 1, [0, 1, 2]), (100, 1024, 1, [0, 1]), (200, 1024, 1, [5, 1]))
    a, b, c = (r.prefix_keys for r in read(tmp_path, content).workload.requests)
    elsewhere = read(tmp_path, content, name="other").workload.requests[0].prefix_keys
    assert a == b
    assert len({*a, *c, *elsewhere}) == 6


def test_prefix_keys_are_the_same_in_another_process(tmp_path):
    requests = read(tmp_path, mooncake((0, 1024, 1, ["a3f", "b07"]))).workload.requests
    script = (
        "import pathlib, sys; from cluster.planning.traces.reader import read_trace; "
        "print(read_trace(pathlib.Path(sys.argv[1])).workload.requests)"
    )
    command = [sys.executable, "-c", script, tmp_path / "trace"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert len(requests[0].prefix_keys) == 2
    assert printed.strip() == str(requests)


def test_the_command_takes_the_option_and_prints_how_it_read_the_trace(tmp_path):
    app = typer.Typer()
    app.command()(simulate)
    flags = [str(write(tmp_path, ONE_ID)), "--fleet=1xh100", "--policy=paceline", "--json"]
    assert "--hash-block" in CliRunner().invoke(app, flags).stderr
    notes = json.loads(CliRunner().invoke(app, [*flags, "--hash-block=256"]).stdout)["notes"]
    assert "trace: a hash id is 256 tokens, from --hash-block" in notes
