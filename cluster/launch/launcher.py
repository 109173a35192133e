"""`paceline serve`: starts the cluster, says how it is going, and stops it on a signal."""

import contextlib
import json
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from actors import ray_compat
from actors.gateway.access import configured_keys
from actors.gateway.listener import bind, is_loopback
from actors.settings import StartupError
from actors.vllm_flags import SERVED_MODEL_NAME
from cluster import status
from cluster.config import Config
from cluster.launch.download import fetch_model
from cluster.launch.flag_check import FlagCheck
from cluster.launch.private_ray import private_ray

APP_NAME = "paceline"
# Many systems' curl is too old for `--json`.
JSON_HEADER = "-H 'Content-Type: application/json'"
POLL_S = 0.25
# Each of Serve's answers takes a good deal of CPU from the actors that are starting.
STATUS_EVERY_S = 0.75


class Launch:
    def __init__(self, config: Config, ray_address: str | None, verbose: bool) -> None:
        self._config = config
        self._ray_address = ray_address
        self._verbose = verbose
        self._key = _first_key(config)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{config.port}"
        self._console = Console(file=os.fdopen(os.dup(1), "w"), highlight=False, soft_wrap=True)
        self._log = "the output above"
        self._terminated = False

    def run(self) -> None:
        config = self._config
        assert config.port is not None
        bind(config.host, config.port, shared=False).close()
        with FlagCheck(config) as flag_check:
            if self._ray_address is None:
                fetch_model(config)
            # SIGINT too: a shell starts its background jobs with that one ignored.
            for stop in (signal.SIGINT, signal.SIGTERM):
                signal.signal(stop, signal.default_int_handler)
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                signal.signal(signal.SIGHUP, signal.default_int_handler)
            with self._output_to_log(), contextlib.ExitStack() as stack:
                try:
                    with self._stage("Starting Ray"):
                        stack.enter_context(self._ray())
                        flag_check.raise_if_failed()
                        self._deploy()
                    with self._stage("Loading the model and warming up"):
                        cluster = self._await_ready(flag_check)
                    self._summarise(cluster)
                    self._serve_until_signalled()
                finally:
                    # A second Ctrl-C must not leave the clean-up half done.
                    signal.signal(signal.SIGINT, signal.SIG_IGN)
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    @contextlib.contextmanager
    def _ray(self) -> Iterator[None]:
        if self._ray_address is None:
            with private_ray():
                yield
            return
        import ray

        try:
            ray.init(address=self._ray_address)
        except (ConnectionError, ValueError) as error:
            raise StartupError(f"Cannot join Ray at {self._ray_address}: {error}") from None
        try:
            yield
        finally:
            ray_compat.start_deleting(APP_NAME)
            ray.shutdown()

    def _deploy(self) -> None:
        import ray
        from ray import serve

        from cluster.application import application

        # Ray has taken SIGTERM for itself.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if self._ray_address is None:
            self._check_gpus(int(ray.cluster_resources().get("GPU", 0)))
        serve.start(proxy_location="Disabled")
        app = application(self._config, gateway_node=ray.util.get_node_ip_address())
        target = serve.RunTarget(app, name=APP_NAME, route_prefix=None)
        serve.run_many([target], wait_for_applications_running=False)

    def _check_gpus(self, gpus: int) -> None:
        """On a cluster more may come. Here a replica without one would wait for ever."""
        config = self._config
        needed = sum(
            config.devices_per_replica(group) * (group.replicas or config.replicas or 1)
            for group in config.groups.values()
        )
        if needed > gpus and (config.device == "gpu" or (config.device == "auto" and gpus)):
            raise StartupError(f"These replicas need {needed} GPUs, and this machine has {gpus}.")

    def _await_ready(self, flag_check: FlagCheck) -> dict[str, Any]:
        from ray import serve

        while True:
            flag_check.raise_if_failed()
            app = serve.status().applications[APP_NAME]
            for message in (*(part.message for part in app.deployments.values()), app.message):
                if cause := ray_compat.startup_failure(message):
                    raise StartupError(f"{cause}\nMore is in {self._log}.")
            if app.status == "RUNNING":
                wanted = sum(
                    sum(part.replica_states.values())
                    for name, part in app.deployments.items()
                    if name != "Admission"
                )
                with contextlib.suppress(status.UnreachableError):
                    status.fetch(self._url, self._key, "/health")
                    cluster: dict[str, Any] = status.fetch(self._url, self._key)
                    if len(cluster["replicas"]) + len(cluster["gateways"]) >= wanted:
                        return cluster
            time.sleep(STATUS_EVERY_S)

    def _serve_until_signalled(self) -> None:
        """Ctrl-C stops at once. SIGTERM lets the open requests finish first."""
        from ray import serve

        def terminate(*_: object) -> None:
            self._terminated = True

        signal.signal(signal.SIGTERM, terminate)
        while not self._terminated:
            time.sleep(POLL_S)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with self._stage("Finishing the open requests"):
            # The gateways go first, so that workers and admission serve what they still hold.
            gateways = serve.get_deployment_handle("Gateway", APP_NAME)
            gateways.broadcast("drain").results()

    def _summarise(self, cluster: dict[str, Any]) -> None:
        config, say = self._config, self._say
        say(f"\nPaceline is serving {config.model} at {self._url}\n", "bold green")
        for replica in cluster["replicas"]:
            memory = status.gigabytes(replica["memory_bytes"])
            say(
                f"  replica {replica['id']}: {replica['device']}, {memory}, "
                f"chunks up to {replica['chunk_size']} tokens, gap {replica['gap_ms']:.0f} ms"
            )
            for warning in replica["warnings"]:
                say(f"    {warning}", "yellow")
        if self._key is None and not is_loopback(config.host):
            say(f"\nWarning: anyone who reaches {config.host} can use it. Set --api-key.", "yellow")
        request = {
            "model": SERVED_MODEL_NAME.value(config.vllm_args) or config.model,
            "messages": [{"role": "user", "content": "Hello!"}],
        }
        key = ' -H "Authorization: Bearer $PACELINE_API_KEY"' if self._key else ""
        body = shlex.quote(json.dumps(request))
        say(f"\n  curl {self._url}/v1/chat/completions{key} {JSON_HEADER} -d {body}")
        say(f"\nLogs are in {self._log}. Ctrl-C stops the cluster.", "dim")

    def _say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, markup=False)

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        if self._console.is_terminal and not self._verbose:
            with self._console.status(name):
                yield
        else:
            self._say(f"{name}...")
            yield

    @contextlib.contextmanager
    def _output_to_log(self) -> Iterator[None]:
        """Ray relays every actor's output to this process's own, from native code too."""
        if self._verbose:
            yield
            return
        log, self._log = tempfile.mkstemp(prefix="paceline-", suffix=".log")
        terminal = {stream: os.dup(stream) for stream in (1, 2)}
        for stream in terminal:
            os.dup2(log, stream)
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for stream, original in terminal.items():
                os.dup2(original, stream)


def _first_key(config: Config) -> str | None:
    return next((key.reveal() for key in configured_keys(config.api_keys)), None)
