"""The Grafana dashboards."""

import itertools
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    DataSourceRef,
    TooltipDisplayMode,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableRefresh,
)

SOURCE = DataSourceRef(type_val="prometheus", uid="${source}")
GOOD = 'paceline_requests_total{outcome="good"}'
JUDGED = 'paceline_requests_total{outcome!~"cancelled|done"}'
Panel = stat.Panel | timeseries.Panel


def series(selector: str) -> str:
    """Narrows `name` or `name{matchers}` to the chosen cluster."""
    name, _, matchers = selector.partition("{")
    return name + '{job="$job"' + (f", {matchers}" if matchers else "}")


def total(selector: str, by: str = "job") -> str:
    return f"sum by ({by}) ({series(selector)})"


def rate(selector: str, by: str = "job") -> str:
    """The rate comes before the sum, so that an actor's restart is not read as a fall."""
    return f"sum by ({by}) (rate({series(selector)}[$__rate_interval]))"


def share(part: str, rest: str) -> str:
    return f"{part} / ({part} + {rest})"


def quantiles(histogram: str) -> dict[str, str]:
    buckets = rate(f"{histogram}_bucket", "le")
    return {f"p{n}": f"histogram_quantile({n / 100}, {buckets})" for n in (50, 90, 99)}


def _queries(legends: dict[str, str]) -> list[prometheus.Dataquery]:
    return [
        prometheus.Dataquery().expr(query).legend_format(legend).ref_id(letter)
        for letter, (legend, query) in zip(ascii_uppercase, legends.items(), strict=False)
    ]


def number(title: str, unit: str, description: str, query: str) -> Panel:
    panel = stat.Panel().title(title).description(description).unit(unit).span(4).height(4)
    latest = common.ReduceDataOptions().calcs(["last"])
    panel = panel.color_mode(BigValueColorMode.NONE).reduce_options(latest)
    # Over a range, a cluster that has gone silent would go on showing its last good value.
    return panel.datasource(SOURCE).targets([q.instant() for q in _queries({title: query})])


def graph(title: str, unit: str, description: str, legends: dict[str, str]) -> Panel:
    panel = timeseries.Panel().title(title).description(description).unit(unit).span(8).height(8)
    panel = panel.legend(common.VizLegendOptions().show_legend(True)).min(0).fill_opacity(10)
    panel = panel.tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    return panel.datasource(SOURCE).targets([*_queries(legends)])


def replicas(title: str, unit: str, description: str, query: str) -> Panel:
    return graph(title, unit, description, {"{{replica}}": query})


def gauge(name: str) -> str:
    # Not a sum: while admission is replaced, the old and the new one may both have a sample.
    return f"max by (replica) ({series(f'paceline_replica_{name}')})"


def counter(name: str, by: str = "replica") -> str:
    return rate(f"paceline_{name}_total", by)


def _dashboard(uid: str, title: str, rows: dict[str, list[Panel]]) -> dashboard.Dashboard:
    source = dashboard.DatasourceVariable("source").label("Prometheus").type("prometheus")
    job = dashboard.QueryVariable("job").label("Cluster").datasource(SOURCE)
    job = job.query("label_values(paceline_replicas, job)")
    job = job.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    link = dashboard.DashboardLink("Paceline").type(DashboardLinkType.DASHBOARDS).tags(["paceline"])
    board = dashboard.Dashboard(title).uid(uid).tags(["paceline"]).time("now-1h", "now")
    board = board.refresh("30s").tooltip(DashboardCursorSync.CROSSHAIR)
    board = board.with_variable(source).with_variable(job)
    board = board.link(link.include_vars(True).keep_time(True))
    ids = itertools.count(1)
    for heading, panels in rows.items():
        board.with_row(dashboard.Row(heading).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return board


def overview() -> dashboard.Dashboard:
    good = rate(GOOD)
    judged = rate(JUDGED)
    ready = total('paceline_replicas{state="ready"}')
    output = rate("vllm:generation_tokens_total")
    target = f"max({series('paceline_replica_gap_target_seconds')})"
    headline = [
        number("Goodput", "reqps", "Streams that met both latency targets.", good),
        number("Attainment", "percentunit", "Their share, cancelled aside.", f"{good} / {judged}"),
        number("Output", "short", "Tokens a second.", output),
        number("Streams", "short", "Queued or running.", total("paceline_open_streams")),
        number("Queued", "short", "Waiting for a replica.", total("paceline_queued_requests")),
        number("Replicas", "short", "Ready for new requests.", ready),
    ]
    latency = [
        graph(
            "First token",
            "s",
            "From arrival to the first token.",
            quantiles("paceline_first_token_seconds"),
        ),
        graph(
            "Gap",
            "s",
            "Between two tokens of a stream, and the slowest replica's target.",
            quantiles("paceline_gap_seconds") | {"target": target},
        ),
        graph(
            "Queue wait",
            "s",
            "From arrival to placement on a replica.",
            quantiles("paceline_queue_wait_seconds"),
        ),
    ]
    traffic = [
        graph(
            "Outcomes",
            "reqps",
            "A late stream missed its first-token deadline, and an uneven one the gap target.",
            {"{{outcome}}": counter("requests", "outcome")},
        ),
        graph(
            "Tokens",
            "short",
            "Tokens a second.",
            {
                "prompt, computed": counter("prefill_tokens", "job"),
                "prompt, cached": counter("prefix_hit_tokens", "job"),
                "output": output,
            },
        ),
        graph(
            "Prefill waiting",
            "short",
            "Prompt tokens yet to be computed.",
            {
                "in the queue": total("paceline_queued_tokens"),
                "on replicas": total("paceline_replica_backlog_tokens"),
            },
        ),
    ]
    faults = [
        graph(
            "Refusals",
            "reqps",
            "Requests turned away.",
            {"{{reason}}": counter("refusals", "reason")},
        ),
        graph(
            "Failovers",
            "reqps",
            "Streams that moved because their worker died or stopped.",
            {"moved": counter("failovers", "job")},
        ),
        graph(
            "Replicas by state",
            "short",
            "A draining replica takes no new requests.",
            {"{{state}}": total("paceline_replicas", "state")},
        ),
    ]
    rows = {"Now": headline, "Latency": latency, "Traffic": traffic, "Sessions": _sessions()}
    rows |= {"Classes and tenants": _classes_and_tenants(), "Models and adapters": _models()}
    rows |= {"Speech": _speech(), "Faults": faults}
    return _dashboard("paceline-overview", "Paceline: cluster", rows)


def _sessions() -> list[Panel]:
    hits, loaded = counter("prefix_hit_tokens", "job"), counter("host_hit_tokens", "job")
    prompts = f"({hits} + {counter('prefill_tokens', 'job')})"
    return [
        graph(
            "Hits by tier",
            "percentunit",
            "The share of prompt tokens that were not computed.",
            {"device": f"({hits} - {loaded}) / {prompts}", "host": f"{loaded} / {prompts}"},
        ),
        graph(
            "Working set",
            "short",
            "Tokens of the long sessions that are kept cached. At the limit, others wait.",
            {
                "contexts": total("paceline_working_set_tokens"),
                "limit": total("paceline_working_set_limit_tokens"),
            },
        ),
        graph(
            "Sessions",
            "short",
            "Those that wait take turns with those in the working set.",
            {
                "in the working set": total("paceline_working_set_sessions"),
                "waiting": total("paceline_waiting_sessions"),
            },
        ),
        graph(
            "Moved turns",
            "percentunit",
            "Turns that went to another replica than their session's last.",
            {"moved": f"{counter('moved_turns', 'job')} / {counter('turns', 'job')}"},
        ),
    ]


def _speech() -> list[Panel]:
    return [
        graph(
            "First audio",
            "s",
            "From arrival to the first chunk of streamed audio.",
            quantiles("paceline_first_audio_seconds"),
        ),
        graph(
            "Underruns",
            "ops",
            "Chunks that came after their listener had run out. Each is an audible gap.",
            {"underruns": counter("audio_underruns", "job")},
        ),
        graph(
            "Speakers",
            "short",
            "Once the answers take every seat, further ones wait.",
            {
                "answers": total("paceline_speaker_streams"),
                "seats": total("paceline_speaker_seats"),
            },
        ),
    ]


def _classes_and_tenants() -> list[Panel]:
    def slowest_hundredth(histogram: str) -> dict[str, str]:
        return {
            "{{class}}": f"histogram_quantile(0.99, {rate(f'{histogram}_bucket', 'class, le')})"
        }

    def tokens(kind: str) -> dict[str, str]:
        return {"{{tenant}}": rate(f'paceline_tenant_tokens_total{{kind="{kind}"}}', "tenant")}

    return [
        graph(
            "Attainment by class",
            "percentunit",
            "The share of streams that met their class's targets.",
            {"{{class}}": f"{rate(GOOD, 'class')} / {rate(JUDGED, 'class')}"},
        ),
        graph(
            "First token by class",
            "s",
            "The 99th percentile.",
            slowest_hundredth("paceline_first_token_seconds"),
        ),
        graph(
            "Gap by class", "s", "The 99th percentile.", slowest_hundredth("paceline_gap_seconds")
        ),
        graph("Prompts by tenant", "short", "Tokens a second.", tokens("prompt")),
        graph("Output by tenant", "short", "Tokens a second.", tokens("completion")),
        graph(
            "Best-effort work",
            "short",
            "Requests that get only what the others leave.",
            {
                "queued": total("paceline_queued_best_effort_requests"),
                "on replicas": total("paceline_replica_best_effort_requests"),
            },
        ),
    ]


def _models() -> list[Panel]:
    def by_model(title: str, unit: str, description: str, query: str) -> Panel:
        return graph(title, unit, description, {"{{model}}": query})

    adapters = f"max by (model, state) ({series('paceline_adapters')})"
    return [
        by_model(
            "Goodput by model", "reqps", "Streams that met their targets.", rate(GOOD, "model")
        ),
        by_model(
            "Attainment by model",
            "percentunit",
            "Their share, cancelled aside.",
            f"{rate(GOOD, 'model')} / {rate(JUDGED, 'model')}",
        ),
        by_model(
            "Queued by model",
            "short",
            "Requests that wait for a replica.",
            total("paceline_queued_requests", "model"),
        ),
        by_model(
            "Replicas by model",
            "short",
            "Ready for new requests. A model that has scaled to zero has none.",
            total('paceline_replicas{state="ready"}', "model"),
        ),
        graph(
            "Adapters",
            "short",
            "A gateway cannot find or read a broken one.",
            {"{{model}} {{state}}": adapters},
        ),
        replicas("Adapters loaded", "short", "On each replica.", gauge("adapters")),
    ]


def scheduler() -> dashboard.Dashboard:
    computed = counter("prefill_tokens")
    prefill = [
        replicas("Grant", "short", "Prefill tokens allowed in a step.", gauge("grant_tokens")),
        replicas(
            "Grant use",
            "percentunit",
            "Near 100%, the gap target is what holds prefill back.",
            f"{computed} / {counter('granted_tokens')}",
        ),
        replicas("Backlog", "short", "Prompt tokens yet to be computed.", gauge("backlog_tokens")),
        graph(
            "Chunks",
            "ops",
            "A prompt that fits in one chunk counts as last.",
            {"{{kind}}": counter("chunks", "kind")},
        ),
        replicas(
            "Prefix hits",
            "percentunit",
            "The share of prompt tokens found in the cache.",
            share(counter("prefix_hit_tokens"), computed),
        ),
        replicas(
            "Step-time error",
            "percentunit",
            "How far steps are from the times that grants assume.",
            gauge("step_error_ratio"),
        ),
    ]
    decode = [
        replicas("Running", "short", "Requests that a replica holds.", gauge("running_requests")),
        replicas(
            "Steady decode",
            "percentunit",
            "The share of steps built on the fast path.",
            share(counter("steady_decode_hits"), counter("steady_decode_fallbacks")),
        ),
        graph(
            "Fallbacks",
            "ops",
            "Why steps were built in full.",
            {"{{reason}}": counter("steady_decode_fallbacks", "reason")},
        ),
    ]
    cache = [
        replicas(
            "KV in use",
            "percentunit",
            "Blocks that running requests hold.",
            f"1 - {gauge('free_blocks')} / {gauge('blocks')}",
        ),
        replicas(
            "KV reserved",
            "percentunit",
            "Free blocks kept for the output of running streams.",
            f"{gauge('reserved_blocks')} / {gauge('blocks')}",
        ),
        replicas("Preemptions", "ops", "Requests that lost their blocks.", counter("preemptions")),
    ]
    devices = [
        replicas("Memory", "decbytes", "As each worker probed it.", gauge("memory_bytes")),
        replicas("Host cache", "decbytes", "As each worker sized it.", gauge("host_cache_bytes")),
        replicas("Chunk size", "none", "The largest chunk.", gauge("chunk_size_tokens")),
        replicas("Missing the gap", "none", "1 if decodes alone overrun it.", gauge("missing_gap")),
    ]
    rows = {"Prefill": prefill, "Decode": decode, "KV cache": cache, "Devices": devices}
    return _dashboard("paceline-scheduler", "Paceline: scheduler and replicas", rows)
