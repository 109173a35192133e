"""Sends each request's record as an OTLP span, through the exporter that vLLM has set up."""

from collections.abc import Mapping

import msgspec
from vllm.tracing import SpanKind, extract_trace_context, instrument_manual

from actors.api.record import Record


def send_span(record: Record, headers: Mapping[str, str]) -> None:
    """The span joins the trace that the request's `traceparent` header names."""
    fields = msgspec.to_builtins(record)
    instrument_manual(
        span_name="paceline_request",
        start_time=int(record.timestamp.timestamp() * 1e9),
        attributes={f"paceline.{name}": v for name, v in fields.items() if v is not None},
        context=extract_trace_context(headers),
        kind=SpanKind.SERVER,
    )
