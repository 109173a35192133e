"""Unpacks the reports of load generators, which hold a whole run in one JSON object."""

import re
from collections.abc import Iterator
from typing import Any

from cluster.planning.traces.cells import parse_number
from cluster.planning.traces.columns import is_header
from cluster.planning.traces.rows import TraceError, object_row

Fields = dict[str, Any]


def export_rows(fields: Fields, notes: list[str]) -> list[Fields] | None:
    """The requests in a report, or None if the object is not one. Adds to `notes`."""
    if "input_lens" in fields or ("num_prompts" in fields and "request_throughput" in fields):
        tool, unpack = "vllm bench serve", _vllm_bench
    elif isinstance(fields.get("benchmarks"), list):
        tool, unpack = "GuideLLM", _guidellm
    elif isinstance(fields.get("experiments"), list) and "service_kind" in fields:
        tool, unpack = "GenAI-Perf", _genai_perf
    else:
        return _wrapped_rows(fields)
    if (note := f"read only the times and lengths in this report of {tool}") not in notes:
        notes.append(note)
    try:
        return list(unpack(fields, notes))
    except (KeyError, TypeError, AttributeError) as error:
        raise TraceError(
            f"it looks like a report of {tool}, but not in a known layout ({error!r})"
        ) from None


def _wrapped_rows(fields: Fields) -> list[Fields] | None:
    """The rows of an object such as {"requests": [...]}."""
    for key in "requests", "data", "rows", "records":
        rows = fields.get(key)
        are_objects = isinstance(rows, list) and set(map(type, rows)) == {dict}
        if are_objects and is_header(object_row(0, fields[key][0]).names):
            return rows
    return None


def _vllm_bench(report: Fields, notes: list[str]) -> Iterator[Fields]:
    """One list for each field. `start_times` are in seconds, and failures have no output."""
    names = "start_times", "input_lens", "output_lens"
    if missing := [name for name in names if name not in report]:
        raise TraceError(
            f"this report of vllm bench serve has no {missing[0]}; "
            "run a current vLLM with --save-result --save-detailed"
        )
    if len({len(report[name]) for name in names}) > 1:
        raise TraceError(f"the lists {', '.join(names)} differ in length")
    for time_s, prompt, output in zip(*(report[name] for name in names), strict=True):
        yield {"time_s": time_s, "input_tokens": prompt, "output_tokens": output}


def _guidellm(report: Fields, notes: list[str]) -> Iterator[Fields]:
    """Each benchmark lists its requests by how they ended. Older versions say `start_time`."""
    if (runs := len(report["benchmarks"])) > 1:
        notes.append(f"its {runs} benchmarks are replayed one after another, each at its own rate")
    listed = sent = 0
    for benchmark in report["benchmarks"]:
        totals = benchmark.get("request_totals") or benchmark.get("metrics", {}).get(
            "request_totals", {}
        )
        sent += int(parse_number(str(totals.get("successful"))) or 0)
        listed += len(benchmark["requests"]["successful"])
        for ending in "successful", "incomplete", "errored":
            for request in benchmark["requests"].get(ending) or ():
                if ending != "successful":
                    yield {"error": ending}
                    continue
                yield {
                    "time": request.get("request_start_time", request.get("start_time")),
                    "input_tokens": request["prompt_tokens"],
                    "output_tokens": request["output_tokens"],
                }
    if listed < sent:
        notes.append(f"it lists only {listed:,} of {sent:,} requests, so give the rate with --rate")


def _genai_perf(report: Fields, notes: list[str]) -> Iterator[Fields]:
    """It keeps each response's raw text, which has token counts only if the server sent usage."""
    any_usage = False
    for experiment in report["experiments"]:
        for request in experiment["requests"]:
            text = "".join(str(output.get("response")) for output in request["response_outputs"])
            usage = dict(re.findall(r'"(prompt_tokens|completion_tokens)":\s*(\d+)', text))
            any_usage |= bool(usage)
            yield {"time_ns": request["timestamp"], **usage}
    if not any_usage:
        raise TraceError(
            "this report of GenAI-Perf has no token counts; run it with stream_options."
            "include_usage among its extra inputs, or use AIPerf's profile_export.jsonl"
        )
