"""`paceline status`: the cluster's state, for people."""

import json
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from actors.config.vllm_flags import SSL_CERTFILE
from cluster.config import Config
from cluster.traffic import Traffic

T = TypeVar("T")

REFRESH_S = 1.0


class UnreachableError(Exception):
    pass


def url_of(config: Config) -> str:
    """Where this machine reaches the gateways of a cluster that it has started."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    scheme = "https" if SSL_CERTFILE.value(config.vllm_args) else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{config.port}"


def base_url(url: str) -> str:
    """A gateway's address, from any of the ways in which people write it."""
    if not url.startswith(("http://", "https://")):
        url = f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")


def fetch(url: str, api_key: str | None, path: str = "/cluster") -> Any:
    return _get(url, api_key, path, lambda body: json.loads(body or "{}"))


def _get(url: str, api_key: str | None, path: str, parse: Callable[[bytes], T]) -> T:
    url = base_url(url)
    api_key = (api_key or "").strip()
    if not api_key.isprintable():
        # urllib's own error would quote the key.
        raise UnreachableError("The API key holds a line break or another control character.")
    # urllib encodes a header as Latin-1, and a gateway expects a key in UTF-8.
    headers = {"Authorization": f"Bearer {api_key}".encode().decode("latin-1")} if api_key else {}
    try:
        request = urllib.request.Request(url + path, headers=headers)
        # $http_proxy is meant for the internet, and usually cannot reach a local cluster.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=10) as response:
            return parse(response.read())
    except urllib.error.HTTPError as error:
        advice = {401: "Give --api-key.", 503: "It is starting, or admission is restarting."}
        raise UnreachableError(
            f"{url} answered {error.code}. {advice.get(error.code, 'Is it Paceline?')}"
        ) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise UnreachableError(f"No Paceline at {url} ({cause}). Check --url.") from None


def watch(console: Console, url: str, api_key: str | None) -> None:
    traffic = Traffic()
    with Live(console=console, auto_refresh=False) as live:
        while True:
            try:
                cluster = fetch(url, api_key)
                traffic.observe(_get(url, api_key, "/metrics", bytes.decode), time.monotonic())
                live.update(Group(render(cluster), Text(), traffic.table()), refresh=True)
            except UnreachableError as error:
                live.update(Text(str(error), "red"), refresh=True)
            time.sleep(REFRESH_S)


def render(cluster: dict[str, Any]) -> RenderableType:
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    several = len(cluster["models"]) > 1
    for heading in ("replica", *["model"] * several, "state", "device"):
        # In a narrow terminal, only the device's name is cut short.
        table.add_column(heading, no_wrap=heading != "device")
    for heading in ("memory", "chunk", "grant", "running", "backlog", "KV", "gap"):
        table.add_column(heading, justify="right", no_wrap=True)
    warnings = list(cluster["refused_keys"])
    for replica in sorted(cluster["replicas"], key=lambda r: (r["model"], r["group"], r["id"])):
        used = 1 - replica["free_blocks"] / replica["total_blocks"]
        table.add_row(
            *(Text(replica[key]) for key in ("id", *["model"] * several)),
            Text(replica["state"], "green" if replica["state"] == "ready" else "yellow"),
            Text(device_of(replica).removeprefix("NVIDIA "), no_wrap=True),
            gigabytes(replica["memory_bytes"]),
            *(f"{replica[k]:,}" for k in ("chunk_size", "prefill_budget", "running")),
            f"{replica['backlog_tokens']:,}",
            f"{used:.0%}",
            Text(f"{replica['gap_ms']:.0f} ms", "red" if replica["missing_gap"] else ""),
        )
        warnings += [f"{replica['id']}: {warning}" for warning in replica["warnings"]]
        if replica["missing_gap"]:
            warnings.append(f"{replica['id']} cannot meet the gap target with this many streams.")
    for group, count in cluster["starting"].items():
        for _ in range(count):
            table.add_row(Text(group, "dim"), *[""] * several, Text("starting", "yellow"))
    warnings += [f"{group} has not started. {why}" for group, why in cluster["not_started"].items()]
    queue = cluster["admission"]
    best_effort = queue["queued_best_effort"]
    heading = (
        f"Replicas: {len(cluster['replicas'])}   Gateways: {len(cluster['gateways'])}   "
        f"Queued: {queue['queued']:,} ({queue['queued_tokens']:,} tokens)"
        + (f", and {best_effort:,} best-effort\n" if best_effort else "\n")
    )
    body = table if table.rows else Text("No replica is ready.", "yellow")
    speakers = [
        f"Speaker {s['id']}: {s['state']}, {s['streams']} of {s['seats']} seats taken"
        for s in cluster["speakers"]
    ]
    caches = map(Text, [*_about_caches(cluster), *speakers])
    return Group(Text(heading), body, *caches, *(Text(warning, "yellow") for warning in warnings))


def _about_caches(cluster: dict[str, Any]) -> Iterator[str]:
    """Each line is left out until there is something to tell."""
    replicas, queue = cluster["replicas"], cluster["admission"]
    if size := sum(replica["host_cache_bytes"] for replica in replicas):
        tokens = sum(replica["host_cache_tokens"] for replica in replicas)
        yield f"Host caches: {gigabytes(size)} ({tokens:,} tokens)"
    found = sum((Counter(replica["prompt_tokens"]) for replica in replicas), Counter[str]())
    if found["on_device"] or found["loaded"]:
        device, host = (found[tier] / found.total() for tier in ("on_device", "loaded"))
        yield f"Prompt tokens cached: {device:.0%} on devices, {host:.0%} in host caches"
    if queue["turns"] or queue["working_set_sessions"]:
        full = queue["working_set_tokens"] / (queue["working_set_limit_tokens"] or 1)
        yield (
            f"Sessions in the working set: {queue['working_set_sessions']:,} ({full:.0%} full), "
            f"{queue['waiting_sessions']:,} waiting   "
            f"Turns moved: {queue['moved_turns']:,} of {queue['turns']:,}"
        )


def device_of(replica: dict[str, Any]) -> str:
    counts = [(len(replica[name]), name) for name in ("ranks", "nodes")]
    return ", ".join([replica["device"], *(f"{n} {name}" for n, name in counts if n > 1)])


def gigabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes else "unknown"
