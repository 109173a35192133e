"""The child process in which `paceline serve` talks to Ray: its driver, in Ray's words.

Ray's native code ends or blocks a driver whose cluster has died, and relays every actor's output to
it. So the driver is a process of its own, and its parent stays free to tell the user what happened.
The driver cleans up and exits when its parent closes their connection, or dies.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from pydantic import SecretStr

from actors.common import ray_compat
from actors.config.deployments import GATEWAYS
from actors.config.settings import StartupError
from actors.gateway.access import configured_keys
from cluster.config import Config, ConfigError
from cluster.launch import events
from cluster.launch.ownership import NAMESPACE, OwnedApplication
from cluster.launch.private_ray import private_ray

# Each status query takes CPU time from the actors, which matters most while they start.
STARTING_POLL_S = 0.75
SERVING_POLL_S = 2.0
DRAIN_POLL_S = 0.5
SLOW_START_S = 30


class Driver:
    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self._plan: events.LaunchPlan = parent.recv()
        self._application = OwnedApplication(self._plan.name)
        self._finish_requests = threading.Event()

    def run(self) -> None:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(KeyboardInterrupt):
            listener = threading.Thread(target=self._listen_to_parent, daemon=True)
            listener.start()
            try:
                self._connect(cleanup)
                self._deploy(cleanup)
                self._send(events.Serving(self._await_ready()))
                while not self._finish_requests.wait(SERVING_POLL_S):
                    self._check_joined_cluster()
                    if self._plan.config is not self._deployed:
                        self._run_application()
                self._drain()
                self._send(events.RequestsFinished())
            except (StartupError, ConfigError) as error:
                self._fail(str(error))
            except Exception as error:
                self._fail(f"Ray failed: {type(error).__name__}: {error}")
            # The listener's one interrupt must come before the clean-up, not in the middle of it.
            listener.join()

    def _listen_to_parent(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while message := self._parent.recv():
                if isinstance(message, events.Redeploy):
                    self._plan = replace(self._plan, config=message.config)
                else:
                    self._finish_requests.set()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _send(self, event: events.DriverEvent) -> None:
        with contextlib.suppress(OSError):  # The parent has gone, and the interrupt is on its way.
            self._parent.send(event)

    def _fail(self, reason: str) -> None:
        traceback.print_exc()
        self._send(events.DriverFailed(reason))

    def _connect(self, cleanup: contextlib.ExitStack) -> None:
        address = self._plan.ray_address
        if address is None:
            cleanup.enter_context(private_ray(self._plan.ray_folder))
            self._send(events.RayStarted(ray_compat.vital_pids()))
            _check_gpus(self._plan.config)
            return
        import ray

        try:
            ray_compat.connect(address, namespace=NAMESPACE)
        except (ConnectionError, ValueError) as error:
            raise StartupError(f"Cannot join Ray at {address}: {error}") from error
        cleanup.callback(ray.shutdown)
        self._send(events.RayStarted(ray_compat.own_raylet_pids()))

    def _deploy(self, cleanup: contextlib.ExitStack) -> None:
        from ray import serve

        def announce(description: str) -> None:
            self._send(events.StageBegan(description))

        with contextlib.ExitStack() as claim:
            if self._plan.ray_address is not None:
                claim.enter_context(self._application.claim_name(announce))
                cleanup.callback(self._application.delete)
            serve.start(proxy_location="Disabled")
            self._run_application()

    def _run_application(self) -> None:
        import ray
        from ray import serve

        from cluster.application import application

        self._deployed = config = self._plan.config
        variables = self._application.variables
        if self._plan.ray_address is not None:
            config, variables = _with_keys_from_here(config), _vllm_variables() | variables
        app = application(config, ray.util.get_node_ip_address(), variables)
        # With no route prefix, it cannot take a route from another application.
        target = serve.RunTarget(app, name=self._plan.name, route_prefix=None)
        serve.run_many([target], wait_for_applications_running=False)

    def _await_ready(self) -> dict[str, Any]:
        from ray import serve

        from actors.admission.serve_view import view_of

        self._send(events.StageBegan("Loading the model and warming up"))
        slow_from_s = time.monotonic() + SLOW_START_S
        while True:
            self._check_joined_cluster()
            app = serve.status().applications[self._plan.name]
            for message in (*(part.message for part in app.deployments.values()), app.message):
                if cause := ray_compat.startup_failure(message):
                    raise StartupError(cause)
            is_slow = time.monotonic() > slow_from_s
            if is_slow and (parts := awaited(view_of(self._plan.name).troubles, app)):
                self._send(events.StillWaiting(parts))
            if app.status == "RUNNING":
                expected = sum(
                    sum(part.replica_states.values())
                    for name, part in app.deployments.items()
                    if name != "Admission"
                )
                gateway = serve.get_deployment_handle(GATEWAYS, self._plan.name)
                if answer := gateway.cluster_if_ready.remote().result():
                    cluster: dict[str, Any] = json.loads(answer)
                    workers = [node for replica in cluster["replicas"] for node in replica["nodes"]]
                    if len([*workers, *cluster["speakers"], *cluster["gateways"]]) >= expected:
                        return cluster
            time.sleep(STARTING_POLL_S)

    def _check_joined_cluster(self) -> None:
        """A private Ray needs no such check, because the parent watches its processes."""
        if self._plan.ray_address is None:
            return
        import ray

        here = ray.get_runtime_context().get_node_id()
        if not any(node["NodeID"] == here and node["Alive"] for node in ray.nodes()):
            raise StartupError("Ray has stopped on this machine, where the gateways ran.")
        # Requests are still served while Serve's controller restarts.
        with contextlib.suppress(ray.exceptions.RayActorError):
            if not self._application.is_deployed():
                name = self._plan.name
                raise StartupError(f"Someone deleted or replaced the application {name!r}.")

    def _drain(self) -> None:
        """Only the gateways stop, so that workers and admission still serve the open requests.

        A gateway that dies has nothing left to finish. Serve replaces it with one that opens the
        port again, so the call is repeated to whichever gateways there are.
        """
        from ray import serve
        from ray.exceptions import RayActorError
        from ray.serve.exceptions import DeploymentUnavailableError

        gateways = serve.get_deployment_handle(GATEWAYS, self._plan.name)
        answers: list[object] = [False]
        with contextlib.suppress(DeploymentUnavailableError):  # No gateway is alive.
            while False in answers:
                answers = gateways.broadcast("drain", DRAIN_POLL_S).results(return_exceptions=True)
                for answer in answers:
                    if isinstance(answer, Exception) and not isinstance(answer, RayActorError):
                        raise answer


def awaited(troubles: Mapping[str, str], app: Any) -> str:
    """What has yet to start, from `serve.status()` for one application."""
    if troubles:
        return "; ".join(f"{part}: {why.rstrip('.')}" for part, why in troubles.items())
    starting = [part for part, own in app.deployments.items() if own.replica_states.get("STARTING")]
    engines = [part for part in starting if part not in ("Admission", GATEWAYS)]
    if engines:
        return f"{', '.join(engines)} to load weights, compile kernels and calibrate"
    return f"{' and '.join(starting)} to start" if starting else ""


def _with_keys_from_here(config: Config) -> Config:
    """The actors of a joined Ray have its environment, in which these keys may not be set."""
    if config.api_keys_file:
        return config
    keys = [
        key.model_copy(update={"key": SecretStr(secret), "env": None, "name": key.label})
        if not key.file and (secret := key.reveal())
        else key
        for key in configured_keys(config.api_keys)
    ]
    return config.model_copy(update={"api_keys": keys})


def _vllm_variables() -> dict[str, str]:
    """Those of this process, except the ones that are a secret or that describe one machine."""
    own = "VLLM_API_KEY", "VLLM_HOST_IP", "VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"
    return {
        name: v for name, v in os.environ.items() if name.startswith("VLLM_") and name not in own
    }


def _check_gpus(config: Config) -> None:
    """A private Ray never gains GPUs, so a replica that lacks one would wait for ever."""
    import ray

    gpus = int(ray.cluster_resources().get("GPU", 0))
    lasting, asleep = 0, [0]
    for model in config.each_model().values():
        for group in model.groups.values():
            each, scale = (layout := model.layout(group)).devices, group.autoscaling
            count = scale.min_replicas if scale else group.replicas or model.replicas or 1
            lasting += each * layout.copies * count
            asleep += [] if count else [each]
    needed = lasting + max(asleep)  # Groups that scale to zero take turns.
    needed += sum(m.speech.replicas or 1 for m in config.each_model().values() if m.speech)
    if needed > gpus and (config.device == "gpu" or (config.device == "auto" and gpus)):
        raise StartupError(f"These replicas need {needed} GPUs, and this machine has {gpus}.")


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    Driver(Connection(descriptor)).run()
