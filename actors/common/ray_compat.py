"""Every use of Ray's internals: what Ray does not document, and may change in any release.

Each name here says what it relies on, and a test fails when that changes: see "Moving to a new Ray"
in docs/development.md. Ray is imported inside the functions, because Ray reads its switches from
the environment as it is imported, and `paceline serve` sets them from this module first.
"""

import ipaddress
import logging
import logging.handlers
import os
import re
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import psutil

# Relies on Serve creating every replica's actor in this Ray namespace.
SERVE_NAMESPACE = "serve"

# Relies on Ray giving the head node, and no other, one unit of this resource.
HEAD_NODE_RESOURCE = "node:__internal_head__"

# Every Paceline actor is asynchronous, so Serve need not run it on a second thread and event loop.
# Relies on each replica reading these switches from its own environment.
REPLICA_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}

# The switches of the Ray that `paceline serve` starts. Ray ignores a name that it does not know.
PRIVATE_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would copy the current folder to its workers, and import from it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray then binds to loopback, and does not look for the machine's outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # By default Ray's actors, and so the engines, yield the CPU to every other process.
    "RAY_worker_niceness": "0",
    # Spare worker processes would never be used, and starting them slows the start-up.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Nothing reads this Ray's own statistics, and collecting them delays the steps of a CPU engine.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    # This Ray has few actors to place, so its control loops can run less often.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}

# Relies on a Ray head asking cloud metadata addresses where it runs only if $HOME lacks this file.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"

# Relies on Ray keeping its logs here, within the folder that `start_local_ray` gives it.
LOGS_FOLDER = "session_latest/logs"


def name_of(address: str) -> str:
    """The short id that Serve's own status and logs give the replica at this address.

    Relies on Serve naming a replica's actor `SERVE_REPLICA::application#deployment#id`.
    """
    return address.rpartition("#")[2]


def sibling_address(address: str, name: str) -> str:
    """That of the replica with this short id in the same deployment. It relies on the same."""
    return f"{address.rpartition('#')[0]}#{name}"


def deployments(application: str) -> dict[str, dict[str, Any]]:
    """Relies on the private client's `get_serve_details`, which returns what the REST API does."""
    from ray.serve.context import _get_global_client

    return dict(
        _get_global_client().get_serve_details()["applications"][application]["deployments"]
    )


def lacks_room(application: str, name: str, deployment: dict[str, Any]) -> bool:
    """Whether a replica waits for resources. Serve says so after 30 s, and a gang shows at once.

    Relies on Serve's words, and on it naming a gang's group after these two, a number and an id.
    """
    import ray
    from ray.serve._private.common import GANG_PG_NAME_PREFIX

    if not deployment["deployment_config"].get("gang_scheduling_config"):
        return "to be scheduled" in deployment["message"]
    prefix = f"{GANG_PG_NAME_PREFIX}{application}_{name}"
    groups = ray.util.placement_group_table().values()
    return any(g["name"].rsplit("_", 2)[0] == prefix and g["state"] == "PENDING" for g in groups)


def free_resources() -> list[dict[str, float]]:
    """Of each node. Ray's public call gives only their sum."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def scale_down_at_once(context: Any) -> None:
    """For an autoscaling policy. Relies on Serve reading the delays from `context` after it."""
    delays = {"downscale_delay_s": 0, "downscale_to_zero_delay_s": 0}
    context.config = context.config.model_copy(update=delays)


def remote_caller(address: str) -> Callable[..., Awaitable[Any]]:
    """Returns `call(function, *arguments)`, which runs a function in one replica's process.

    The function's first argument is Ray's actor. This blocks while Ray looks the replica up. A
    Serve handle cannot choose its replica, so this relies on `SERVE_NAMESPACE`, and on the
    `__ray_call__` method that Ray adds to every actor.
    """
    import ray

    if not ray.is_initialized():
        # Ray would start a cluster of its own to look in.
        raise ConnectionError("This process is not connected to Ray.")
    method = ray.get_actor(address, SERVE_NAMESPACE).__ray_call__.options(enable_task_events=False)
    return lambda *arguments: method.remote(*arguments)


def prepare_replica() -> None:
    """Adapts the process that Serve has started for a replica. Each constructor calls it first."""
    # The process runs in the folder where Ray was started. vLLM starts children with `python -m`,
    # which without this variable would import any `random.py` or `actors.py` that lies there.
    os.environ["PYTHONSAFEPATH"] = "1"
    _keep_grpc_on_loopback()
    _keep_log_file_open()


def _keep_grpc_on_loopback() -> None:
    """On a loopback node, stops Serve from opening this replica's gRPC port to the network.

    Relies on Serve binding a fixed `[::]:0` through this name, after the constructor has returned.
    """
    import ray
    from ray.serve._private import replica

    if ipaddress.ip_address(node := ray.util.get_node_ip_address()).is_loopback:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{node}:0")


def _keep_log_file_open() -> None:
    """Lets this replica's log file survive `logging.config.dictConfig`, which vLLM calls.

    That call closes every handler in the process. A closed `MemoryHandler` forgets its file, so
    nothing more is written. A restarted Serve controller also asks each replica for that file's
    name, and replaces a replica that cannot answer.

    Relies on Serve writing the file through a `MemoryHandler` of the logger `ray.serve`, to a file
    handler that opens its file again when it has been closed.
    """
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, logging.handlers.MemoryHandler):
            handler.close = handler.flush  # type: ignore[method-assign]


def operators_thread_count() -> str | None:
    """OMP_NUM_THREADS as this process was given it. Where it was unset, Ray has since set it.

    Relies on Ray retitling its workers without writing over their first environment.
    """
    return psutil.Process().environ().get("OMP_NUM_THREADS") or None


def node_resource(address: str) -> str:
    """Relies on Ray giving each node one unit of a resource that is named after its IP address."""
    return f"node:{address}"


def connect(address: str, **options: Any) -> None:
    """Calls `ray.init`, and keeps the current folder off the import path of Ray's workers.

    Ray puts that folder first on their path, where a user's `scheduler.py` would hide our package.
    Here it stays only if this process imports from it too, as under `python -m`.

    Relies on Ray adding the folder to `JobConfig._py_driver_sys_path`, then calling `_serialize`.
    """
    import ray
    from ray.job_config import JobConfig

    class SamePathJobConfig(JobConfig):
        def _serialize(self) -> bytes:
            paths: list[str] = self._py_driver_sys_path
            paths[:] = [path for path in paths if path in sys.path]
            return super()._serialize()

    # Ray Client adds no folder, and could not send this class to its server.
    job_config = None if "://" in address else SamePathJobConfig()
    ray.init(address=address, job_config=job_config, **options)


def start_local_ray(address: str, folder: str, **options: Any) -> None:
    """Starts a one-node Ray that listens on `address`, with its sockets and logs in `folder`.

    Relies on two private arguments of `ray.init`.
    """
    connect("local", _node_ip_address=address, _temp_dir=folder, **options)


def own_raylet_pids() -> list[int]:
    """The raylet of the node that this driver has joined, if this process can see it.

    Relies on Ray giving that program its node's id as `--node_id`.
    """
    import ray

    flag = f"--node_id={ray.get_runtime_context().get_node_id()}"
    processes = psutil.process_iter(["name", "cmdline"], ad_value=())
    return [p.pid for p in processes if p.info["name"] == "raylet" and flag in p.info["cmdline"]]


def vital_pids() -> list[int]:
    """The two processes without which the Ray that this process started is dead.

    Relies on their being this process's children, under these names. The raylet exits if one of
    Ray's agents dies, and Ray restarts Serve's controller, so nothing else need be watched.
    """
    children = {child.name(): child.pid for child in psutil.Process().children()}
    return [children["gcs_server"], children["raylet"]]


def deployment_environments(application: str) -> list[dict[str, str]] | None:
    """The variables that `serve.run` set for each deployment of an application.

    None if there is no such application, or if it came from a config file. Relies on the private
    client's `get_serve_details`, which returns what the dashboard's REST API documents.
    """
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    details = client and client.get_serve_details()["applications"].get(application)
    if not details or details["source"] != "imperative":
        return None
    configs = (deployment["deployment_config"] for deployment in details["deployments"].values())
    options = (config.get("ray_actor_options", {}) for config in configs)
    return [option.get("runtime_env", {}).get("env_vars", {}) for option in options]


def start_deleting(application: str) -> None:
    """Has Serve delete an application, and does not wait for its actors to drain.

    Relies on the private argument `_blocking` of `serve.delete`, and on the controller taking one
    driver's calls in order.
    """
    from ray import serve

    serve.delete(application, _blocking=False)
    serve.status()  # Once this returns, the driver can exit without the deletion being lost.


def startup_failure(message: str) -> str | None:
    """Why an actor could not start, if this message from `serve.status()` says that one could not.

    Relies on Serve's message quoting the constructor's traceback, in colour, from the first failed
    attempt on. A `StartupError` explains itself, so only its text is kept.
    """
    if "failed to start" not in message and "Error" not in message:
        return None
    return re.sub(r"\x1b\[[0-9;]*m", "", message).rpartition("StartupError: ")[2].strip()


def with_version(deployment: Any, version: str) -> Any:
    """Makes Serve restart this deployment's replicas only when `version` or their options change.

    Serve would restart every deployment at any change to an application's arguments. Relies on it
    doing so by assigning one `version` to each one's `_deployment_config`.
    """
    from ray.serve._private.config import DeploymentConfig

    class KeepsItsVersion(DeploymentConfig):
        def __setattr__(self, name: str, value: object) -> None:
            if name != "version":
                super().__setattr__(name, value)

    settings = dict(deployment._deployment_config) | {"version": version}
    deployment._deployment_config = KeepsItsVersion.model_construct(**settings)
    return deployment
