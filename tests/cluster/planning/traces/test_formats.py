"""Usage logs, request logs and load generators' reports, in the layouts that their tools write."""

import json

import pytest

from cluster.planning.traces.reader import TraceError
from tests.cluster.planning.traces.support import jsonl, read, said

START = 1_780_000_000
# Seconds, prompt tokens, output tokens and cached tokens.
REQUESTS = [(0, 900, 30, 0), (3, 21_000, 250, 20_480), (4, 64, 7, 0)]


def chat(t, prompt, output, cached):
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    usage["prompt_tokens_details"] = {"cached_tokens": cached} if cached else None
    return {"id": "c", "created": START + t, "choices": [{"text": "Hi"}], "usage": usage}


def responses(t, prompt, output, cached):
    usage = {"input_tokens": prompt, "output_tokens": output}
    usage["input_tokens_details"] = {"cached_tokens": cached}
    return {"created_at": START + t, "error": None, "output": [{"type": "message"}], "usage": usage}


def batch(*request):
    return {
        "custom_id": "a",
        "response": {"status_code": 200, "body": chat(*request)},
        "error": None,
    }


def anthropic(t, prompt, output, cached):
    usage = {"input_tokens": 4, "output_tokens": output, "cache_read_input_tokens": cached}
    usage["cache_creation_input_tokens"] = prompt - cached - 4
    return {"timestamp": f"2026-03-02T09:00:0{t}Z", "message": {"content": [], "usage": usage}}


def both_apis(t, prompt, output, cached):
    """Proxies add Anthropic's fields to OpenAI's, whose prompt_tokens include the cached ones."""
    response = chat(t, prompt, output, cached)
    response["usage"] |= {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 9}
    return {"request": {"prompt": "Hello"}, "response": response}


def request_log(t, prompt, output, cached):
    line = {"version": 1, "timestamp": START + t, "id": "r", "model": "m", "tenant": f"team-{t}"}
    line |= {"class": "agent" if t else "default", "replica": "a", "prompt_tokens": prompt}
    line |= {"cached_tokens": cached, "completion_tokens": output, "queue_ms": 1.5}
    return line | {"first_token_ms": 80, "worst_gap_ms": 31, "failovers": 0, "outcome": "good"}


def aiperf(t, prompt, output, _):
    start_ns = (START + t) * 10**9
    counts = {"input_sequence_length": prompt, "output_sequence_length": output}
    counts["output_token_count"] = output - 1
    return {
        "metadata": {"request_start_ns": start_ns, "request_end_ns": start_ns + 5},
        "metrics": {name: {"value": n, "unit": "tokens"} for name, n in counts.items()},
        "error": None,
    }


def vllm_bench():
    times, prompts, outputs, _ = zip(*REQUESTS, strict=True)
    report = {"date": "20260302-090000", "num_prompts": 3, "request_throughput": 0.7}
    report |= {"input_lens": prompts, "output_lens": outputs, "itls": [[0.01]] * 3}
    # Seconds since the machine started, which happen to look like a spreadsheet's days.
    return report | {"start_times": [45_000.5 + t for t in times]}


def guidellm(time_key, sent=3):
    good = [
        {time_key: START + t, "prompt_tokens": prompt, "output_tokens": output, "output": "Hi"}
        for t, prompt, output, _ in REQUESTS
    ]
    requests = {"successful": good, "errored": [{time_key: None}], "incomplete": [], "total": None}
    metrics = {"request_totals": {"successful": sent}}
    return json.dumps({"benchmarks": [{"metrics": metrics, "requests": requests}]}, indent=1)


def genai_perf(event):
    requests = [
        {
            "timestamp": (START + request[0]) * 10**9,
            "response_outputs": [{"response": f"data: {json.dumps(event(*request))}"}],
        }
        for request in REQUESTS
    ]
    return json.dumps({"experiments": [{"requests": requests}], "service_kind": "openai"})


def requests_of(trace):
    return [(r.arrival_ms / 1000, *r[1:3], r.cached_tokens) for r in trace.workload.requests]


@pytest.mark.parametrize("line", [chat, responses, batch, anthropic, both_apis, request_log])
def test_a_log_gives_its_requests_and_their_cached_tokens(tmp_path, line):
    trace = read(tmp_path, jsonl(line(*request) for request in REQUESTS))
    assert requests_of(trace) == REQUESTS
    assert "93% of its prompt tokens were cached" in said(trace)


EXPORTS = {
    "AIPerf": jsonl(aiperf(*request) for request in REQUESTS),
    "vllm bench serve": json.dumps(vllm_bench()),
    "GuideLLM": guidellm("request_start_time"),
    "older GuideLLM": guidellm("start_time"),
    "GenAI-Perf": genai_perf(chat),
    "BurstGPT": "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Log Type\n"
    + "".join(f"{t + 5},a,2,GPT-4,{i},{o},API log\n" for t, i, o, _ in REQUESTS),
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_a_load_generators_export_gives_its_requests(tmp_path, tool):
    assert requests_of(read(tmp_path, EXPORTS[tool])) == [(*r[:3], 0) for r in REQUESTS]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"num_prompts": 3, "request_throughput": 0.7}', "--save-detailed"),
        (json.dumps(vllm_bench() | {"input_lens": [1]}), "differ in length"),
        ('{"benchmarks": [{"id": 1}]}', "GuideLLM, but not in a known layout"),
        (genai_perf(lambda *_: {"choices": []}), "no token counts"),
        (jsonl([anthropic(*REQUESTS[0])["message"]]), "line 1 has no time"),
        ("time,input,output,cached_tokens\n0,5,5,900", "must include them"),
    ],
)
def test_a_file_that_lacks_what_a_trace_needs_says_so(tmp_path, content, cause):
    with pytest.raises(TraceError, match=cause):
        read(tmp_path, content)


def test_a_report_that_lists_only_a_sample_says_that_its_rate_is_wrong(tmp_path):
    assert "only 3 of 500 requests" in said(read(tmp_path, guidellm("start_time", sent=500)))


@pytest.mark.parametrize(
    "failure",
    [
        {"custom_id": "b", "response": None, "error": {"code": "batch_expired"}},
        {"custom_id": "b", "response": {"status_code": 429, "body": {}}, "error": None},
        request_log(9, 50, None, None) | {"outcome": "refused"},
        request_log(9, 50, 0, 0),
    ],
)
def test_failed_requests_are_counted_but_never_stop_it(tmp_path, failure):
    trace = read(tmp_path, jsonl([*(batch(*request) for request in REQUESTS), *[failure] * 9]))
    assert requests_of(trace) == REQUESTS
    assert "left out 9 requests that failed" in said(trace)


def test_tenants_and_classes_are_carried_and_other_columns_are_named(tmp_path):
    trace = read(tmp_path, jsonl(request_log(*request) for request in REQUESTS))
    labels = [(r.tenant, r.service_class) for r in trace.workload.requests]
    assert labels == [("team-0", "default"), ("team-3", "agent"), ("team-4", "agent")]
    assert "its service classes are agent, default" in said(trace)
    assert trace.notes[-1] == (
        "ignored the columns version, id, model, replica, queue_ms, first_token_ms, "
        "worst_gap_ms, failovers, outcome"
    )


def test_a_tables_cached_column_may_be_blank_and_leaves_the_last_token_to_compute(tmp_path):
    content = "time,input,output,Cached Tokens\n0,9,1,\n1,9,1,N/A\n2,9,1,4\n3,9,1,9"
    assert [r.cached_tokens for r in read(tmp_path, content).workload.requests] == [0, 0, 4, 8]


def test_a_columns_name_cannot_write_control_characters_to_the_terminal(tmp_path):
    assert "'\\x1b[2J'" in said(read(tmp_path, "time,input,output,\x1b[2J\n0,1,1,1"))
