"""A stand-in for a kubelet, which runs each container's command as a process and probes it.

It enforces no resource limit, user or network policy, and it restarts no container.
"""

import contextlib
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from cluster.launch.private_ray import private_home
from tests import rays
from tests.kuberay import containers, network

NAME = "node"
TICK_S = 0.5
# A real kubelet takes up to a minute or so.
VOLUME_SYNC_S = 5
# A raylet dies if its agent takes over 15 s to start, as when several share a few slow cores.
AGENT_PORT, MOST_START_S = 52365, 90
MERGE = {"Content-Type": "application/merge-patch+json"}


class Kubelet:
    """Holds a thread for each pod. It also schedules the pods, all onto its one node."""

    def __init__(self, kubernetes, folder):
        self.kubernetes, self.folder = kubernetes, folder
        self.stopping = threading.Event()
        self.starting = threading.Lock()
        """Held by the one pod whose Ray is starting."""
        self.pods = {}
        """The API server's latest word on each pod, by its uid."""
        self.name_files = {f"/etc/{name}": folder / name for name in ("hosts", "resolv.conf")}
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (folder / "hosts").touch()
        self._threads = ThreadPoolExecutor(64)
        self._work = {}

    def __enter__(self):
        addresses = [{"type": "InternalIP", "address": network.NODE}]
        node = {"metadata": {"name": NAME}, "status": {"addresses": addresses}}
        self.kubernetes.api.post("/api/v1/nodes", json=node).raise_for_status()
        self._work[NAME] = self._threads.submit(self._watch)
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._threads.shutdown()
        self.check()

    def check(self):
        for work in list(self._work.values()):
            if work.done():
                work.result()

    def log(self, pod, container="ray"):
        """What `kubectl logs` would show."""
        file = self.folder / pod["metadata"]["name"] / f"{container}.log"
        return file.read_text(errors="replace") if file.exists() else ""

    def claim(self, name):
        return self.folder / "claims" / name

    def _watch(self):
        while not self.stopping.wait(TICK_S):
            pods = self.kubernetes.get("/api/v1/pods")["items"]
            self.pods = {pod["metadata"]["uid"]: pod for pod in pods}
            text = network.hosts(self.kubernetes.get("/api/v1/services")["items"], pods)
            if text != (self.folder / "hosts").read_text():
                # In place and never empty, because the containers have this very file mounted.
                with (self.folder / "hosts").open("r+") as file:
                    file.write(text)
                    file.truncate()
            for uid in self.pods.keys() - self._work.keys():
                self._work[uid] = self._threads.submit(Pod(self, self.pods[uid]).live)


class Pod:
    def __init__(self, kubelet, pod):
        self._kubelet, self._pod, self._api = kubelet, pod, kubelet.kubernetes.api
        self._name = pod["metadata"]["name"]
        self._path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{self._name}"
        self._folder = kubelet.folder / self._name
        self._reported, self._synced_s = None, 0.0

    def live(self):
        self._api.post(f"{self._path}/binding", json=self._binding())
        with rays.namespace() as self._namespace:
            self._address = network.attach(self._namespace)
            self._sync_volumes()
            for container in self._pod["spec"].get("initContainers", ()):
                self._run([container], "Pending")
            self._run(self._pod["spec"]["containers"], "Running")
        while not self._deleted():
            time.sleep(TICK_S)
        if self._pod["metadata"]["uid"] in self._kubelet.pods:
            self._api.delete(self._path, params={"gracePeriodSeconds": 0})

    def _binding(self):
        return {"metadata": {"name": self._name}, "target": {"kind": "Node", "name": NAME}}

    def _deleted(self):
        now = self._kubelet.pods.get(self._pod["metadata"]["uid"])
        return self._kubelet.stopping.is_set() or not now or "deletionTimestamp" in now["metadata"]

    def _run(self, specs, phase):
        if self._deleted():
            return
        running, kill_s = self._start_in_turn(specs), None
        try:
            while any(c.process.poll() is None for c in running):
                if self._kubelet.stopping.is_set() or (kill_s and time.monotonic() > kill_s):
                    break
                if self._deleted() and kill_s is None:
                    kill_s = time.monotonic() + self._pod["spec"]["terminationGracePeriodSeconds"]
                    for container in running:
                        container.terminate()
                self._report(phase, [c.status() for c in running if phase == "Running"])
                self._sync_volumes()
                time.sleep(TICK_S)
        finally:
            for container in running:
                container.process.kill()
                container.process.wait()
        if phase == "Running":
            failed = any(container.process.returncode for container in running)
            self._report("Failed" if failed else "Succeeded", [c.status() for c in running])

    def _start_in_turn(self, specs):
        is_ray = specs[0]["name"] == "ray"
        with self._kubelet.starting if is_ray else contextlib.nullcontext():
            running = [Container(spec, self._start(spec), self._address) for spec in specs]
            self._report("Pending", [])
            until_s = time.monotonic() + MOST_START_S * is_ray
            while time.monotonic() < until_s and running[0].process.poll() is None:
                with contextlib.suppress(OSError):
                    socket.create_connection((self._address, AGENT_PORT), TICK_S).close()
                    break
                time.sleep(TICK_S)
        return running

    def _start(self, spec):
        home = self._folder / spec["name"]
        home.mkdir(parents=True, exist_ok=True)
        mounts = self._kubelet.name_files | {"/run/home": private_home(home)}
        mounts |= {m["mountPath"]: self._volume(m["name"]) for m in spec.get("volumeMounts", ())}
        variables = containers.variables(self._kubelet.kubernetes, self._pod, spec)
        words = *containers.sandbox(self._name, mounts), *containers.command(spec, variables)
        with (self._folder / f"{spec['name']}.log").open("wb") as log:
            return subprocess.Popen(
                self._namespace.command(*words),
                env=variables | {"HOME": "/run/home"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _volume(self, name):
        (volume,) = (volume for volume in self._pod["spec"]["volumes"] if volume["name"] == name)
        claim = volume.get("persistentVolumeClaim")
        return self._kubelet.claim(claim["claimName"]) if claim else self._folder / "volumes" / name

    def _sync_volumes(self):
        if time.monotonic() > self._synced_s + VOLUME_SYNC_S:
            for volume in self._pod["spec"].get("volumes", ()):
                if not (self._synced_s and "projected" in volume):
                    folder = self._volume(volume["name"])
                    containers.fill(self._kubelet.kubernetes, self._pod, volume, folder)
            self._synced_s = time.monotonic()

    def _report(self, phase, statuses):
        ready = phase == "Running" and all(status["ready"] for status in statuses)
        status = {
            "phase": phase,
            "podIP": self._address,
            "podIPs": [{"ip": self._address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": statuses,
        }
        if status != self._reported:
            response = self._api.patch(
                f"{self._path}/status", json={"status": status}, headers=MERGE
            )
            assert response.is_success or response.status_code == 404, response.text
            self._reported = status


class Container:
    def __init__(self, spec, process, address):
        self.process, self._spec = process, spec
        self._alive = Probe(spec.get("livenessProbe"), address, passing=True)
        self._ready = Probe(spec.get("readinessProbe"), address, passing=False)

    def terminate(self):
        """The signal is for the container's first process, which is the sandbox's child."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children():
                child.terminate()

    def status(self):
        if not self._alive.passes():
            self.process.kill()
        code = self.process.poll()
        return {
            "name": self._spec["name"],
            "image": self._spec["image"],
            "ready": code is None and self._ready.passes(),
            "state": {"running": {}} if code is None else {"terminated": {"exitCode": code}},
        }


class Probe:
    def __init__(self, spec, address, *, passing):
        self._spec, self._address, self._passing = spec, address, passing or not spec
        self._due_s = time.monotonic() + (spec or {}).get("initialDelaySeconds", 0)
        self._failures = 0

    def passes(self):
        if self._spec and time.monotonic() >= self._due_s:
            self._due_s = time.monotonic() + self._spec["periodSeconds"]
            self._failures = 0 if self._answers() else self._failures + 1
            if not self._failures or self._failures >= self._spec["failureThreshold"]:
                self._passing = not self._failures
        return self._passing

    def _answers(self):
        timeout_s = self._spec["timeoutSeconds"]
        with contextlib.suppress(OSError, httpx.TransportError):
            if page := self._spec.get("httpGet"):
                url = f"http://{self._address}:{page['port']}{page['path']}"
                return httpx.get(url, timeout=timeout_s, trust_env=False, verify=False).is_success
            with socket.create_connection(
                (self._address, self._spec["tcpSocket"]["port"]), timeout_s
            ):
                return True
        return False
