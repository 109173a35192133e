"""Starts a private Ray, uses each part of `actors.common.ray_compat` on it, and writes what it saw.

It is a program of its own, because Ray reads its switches only as it is first imported.
"""

import json
import logging.config
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from actors.admission.serve_view import view_of
from actors.common import ray_compat
from actors.config.settings import StartupError
from benchmarks.harness.servers import wait_for
from cluster.launch.private_ray import private_ray


class Probe:
    async def __init__(self):
        ray_compat.prepare_replica()
        logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
        logging.getLogger("ray.serve").error("Written after dictConfig")

    async def describe(self):
        import ray
        from ray import serve
        from ray.serve._private import constants

        return {
            "address": ray.get_runtime_context().get_actor_name(),
            "id": serve.get_replica_context().replica_id.unique_id,
            "pid": os.getpid(),
            "thread": threading.current_thread().name,
            "switches": [getattr(constants, name) for name in ray_compat.REPLICA_ENVIRONMENT],
            "threads": [os.environ["OMP_NUM_THREADS"], ray_compat.operators_thread_count()],
            "child_status": subprocess.call([sys.executable, "-c", "import random"]),  # noqa: ASYNC221
        }


class Failing:
    def __init__(self):
        raise StartupError("The reason, in full.")


def observe(folder):
    import ray
    from ray import serve
    from ray.serve.config import GangSchedulingConfig

    def failure():
        deployments = serve.status().applications["failing"].deployments.values()
        return next((ray_compat.startup_failure(part.message) for part in deployments), None)

    serve.start(proxy_location="Disabled")
    options = {"num_cpus": 0, "runtime_env": {"env_vars": ray_compat.REPLICA_ENVIRONMENT}}
    probe, failing = (serve.deployment(c, ray_actor_options=options) for c in (Probe, Failing))
    replica = serve.run(probe.bind(), name="probe", route_prefix=None).describe.remote().result()
    call = ray_compat.remote_caller(replica["address"])
    replica["call_thread"] = ray.get(call(lambda _: threading.current_thread().name))
    given = {"num_cpus": 0, "runtime_env": {"env_vars": {"OMP_NUM_THREADS": "1"}}}
    replica["given_threads"] = ray.get(
        ray.remote(ray_compat.operators_thread_count).options(**given).remote()
    )
    sockets = psutil.Process(replica["pid"]).net_connections()
    (log,) = (folder / ray_compat.LOGS_FOLDER / "serve").glob("replica_probe_*.log")
    seen = {
        "replica": replica,
        "called_pid": ray.get(call(lambda _: os.getpid())),
        "resources": ray.cluster_resources(),
        "listening": [socket.laddr.ip for socket in sockets if socket.status == "LISTEN"],
        "replica_log": log.read_text(),
        "vital": [psutil.Process(pid).name() for pid in ray_compat.vital_pids()],
        "environments": ray_compat.deployment_environments("probe"),
    }
    ray_compat.start_deleting("probe")
    target = serve.RunTarget(failing.bind(), name="failing", route_prefix=None)
    gang = serve.deployment(
        Failing,
        name="Worker",
        num_replicas=2,
        ray_actor_options={"num_cpus": 0, "resources": {"absent": 4}},
        gang_scheduling_config=GangSchedulingConfig(gang_size=2),
    )
    unplaced = serve.RunTarget(gang.bind(), name="un_placed", route_prefix=None)
    serve.run_many([target, unplaced], wait_for_applications_running=False)
    seen["view"] = vars(wait_for(lambda: (found := view_of("un_placed")).troubles and found))
    seen["free"] = ray_compat.free_resources()
    seen["failure"] = wait_for(failure)
    wait_for(lambda: "probe" not in serve.status().applications)
    return seen | {"environments_after_deletion": ray_compat.deployment_environments("probe")}


if __name__ == "__main__":
    os.environ.pop("OMP_NUM_THREADS", None)
    with tempfile.TemporaryDirectory(dir="/tmp") as name, private_ray(Path(name)):
        Path(sys.argv[1]).write_text(json.dumps(observe(Path(name))))
