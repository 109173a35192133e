"""What `paceline serve` prints: each stage of the start, and a summary once it is serving."""

import contextlib
import json
import shlex
from typing import Any

from rich.console import Console

from actors.api.listener import is_loopback
from actors.gateway.access import configured_keys
from cluster import status
from cluster.config import Config

# Many systems' curl is too old for `--json`.
JSON_HEADER = "-H 'Content-Type: application/json'"


class Screen(contextlib.AbstractContextManager["Screen"]):
    def __init__(self, verbose: bool) -> None:
        self._console = Console(highlight=False, soft_wrap=True, markup=False)
        # With --verbose the logs share the terminal, and would tear a spinner's line.
        animated = self._console.is_terminal and not verbose
        self._spinner = self._console.status("") if animated else None
        self._stage: str | None = None

    def show_stage(self, description: str) -> None:
        if self._spinner is not None:
            self._spinner.update(description)
            self._spinner.start()
        elif description != self._stage:
            self._console.print(f"{description}...")
        self._stage = description

    def note(self, text: str) -> None:
        self._console.print(text)

    def show_summary(self, config: Config, cluster: dict[str, Any], log_name: str) -> None:
        self._stop_spinner()
        say, url = self._console.print, status.url_of(config)
        has_key = config.api_keys_file or configured_keys(config.api_keys)
        say(
            f"\nPaceline is serving {', '.join(config.models) or config.model} at {url}\n",
            style="bold green",
        )
        for replica in cluster["replicas"]:
            memory = status.gigabytes(replica["memory_bytes"])
            host = replica["host_cache_bytes"]
            model = f" of {replica['model']}" if config.models else ""
            say(
                f"  replica {replica['id']}{model}: {status.device_of(replica)}, {memory}, "
                f"chunks up to {replica['chunk_size']} tokens, gap {replica['gap_ms']:.0f} ms"
                + (f", host cache {status.gigabytes(host)}" if host else "")
            )
            for warning in replica["warnings"]:
                say(f"    {warning}", style="yellow")
        for speaker in cluster["speakers"]:
            say(f"  speaker {speaker['id']}: {speaker['device']}, {speaker['seats']} seats")
        if not has_key and not is_loopback(config.host):
            warning = f"Warning: anyone who reaches {config.host} can use it. Set --api-key."
            say(f"\n{warning}", style="yellow")
        request = {
            "model": next(iter(config.each_model())),
            "messages": [{"role": "user", "content": "Hello!"}],
        }
        key = ' -H "Authorization: Bearer $PACELINE_API_KEY"' if has_key else ""
        body = shlex.quote(json.dumps(request))
        say(f"\n  curl {url}/v1/chat/completions{key} {JSON_HEADER} -d {body}")
        say(f"\nLogs are in {log_name}. Ctrl-C stops the cluster.", style="dim")

    def _stop_spinner(self) -> None:
        if self._spinner is not None:
            self._spinner.stop()

    def __exit__(self, *_: object) -> None:
        self._stop_spinner()
