"""Several `paceline serve --ray-address` on one Ray. The last test ends that Ray.

No launch here gets as far as serving: its worker asks for a resource that no node has.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.harness.servers import BIN, START_S, free_port, spawn, wait_for
from tests import rays

pytestmark = pytest.mark.engine

# Someone else's use of the cluster. It deploys each name that it is sent, and prints what exists.
NEIGHBOUR = """
import json, sys
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0, "resources": {"absent": 1}})
class Theirs:
    pass

for line in sys.stdin:
    if name := line.strip():
        serve.start(proxy_location="Disabled")
        target = serve.RunTarget(Theirs.bind(), name=name, route_prefix=f"/{name}")
        serve.run_many([target], wait_for_applications_running=False)
    apps = serve.status().applications.items()
    print("=", json.dumps({n: sorted(a.deployments) for n, a in apps if a.status != "DELETING"}))
"""
OURS, THEIRS = ["Admission", "Gateway", "Worker"], ["Theirs"]


@pytest.fixture(scope="module")
def head():
    with rays.namespace() as namespace, namespace.entered(), rays.node("--num-cpus=1") as node:
        yield node


@pytest.fixture(scope="module")
def applications(head):
    """Returns each application's deployments, after the neighbour has deployed `deploy`."""
    environment = os.environ | head.environment | {"RAY_ADDRESS": head.address}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-uc", NEIGHBOUR], env=environment, **pipes) as process:

        def ask(deploy=""):
            print(deploy, file=process.stdin)
            return json.loads(next(line for line in process.stdout if line.startswith("= "))[2:])

        yield ask
        process.kill()


@pytest.fixture
def launch(head, tmp_path):
    (config := tmp_path / "config.yaml").write_text("groups: {default: {resources: {absent: 1}}}")
    with contextlib.ExitStack() as stack:

        def start(*flags):
            port = free_port()
            command = [BIN / "paceline", "serve", "--ray-address", head.address, "--config", config]
            command += ["--port", str(port), *flags]
            return stack.enter_context(spawn(command, port, **head.environment))

        yield start


def settled(server):
    """Waits until the launch has deployed or exited, and returns its output."""
    wait_for(
        lambda: server.process.poll() is not None or "Loading" in server.log.read_text(), START_S
    )
    return server.log.read_text()


def test_of_two_starts_under_one_name_one_is_refused_and_deletes_nothing(launch, applications):
    both = [launch(), launch()]
    refused, winner = sorted(both, key=lambda server: "Loading" in settled(server))
    assert refused.process.wait(60) == 1
    assert "already has an application named 'paceline'" in settled(refused)
    assert applications() == {"paceline": OURS}

    winner.process.send_signal(signal.SIGINT)
    assert winner.process.wait(60) == 0
    assert applications() == {}


def test_another_application_is_left_alone_even_when_it_replaces_ours(launch, applications):
    applications(deploy="theirs")
    refused, beside = launch("--name", "theirs"), launch("--name", "ours")
    assert "already has an application named 'theirs'" in settled(refused)
    assert refused.process.wait(60) == 1
    settled(beside)
    assert applications() == {"theirs": THEIRS, "ours": OURS}

    applications(deploy="ours")
    assert beside.process.wait(120) == 1
    assert "deleted or replaced the application 'ours'" in beside.log.read_text()
    wait_for(lambda: applications() == {"theirs": THEIRS, "ours": THEIRS})


def test_the_death_of_a_joined_ray_ends_the_command(head, launch):
    server = launch("--name", "last")  # Serve may still be deleting the first test's.
    assert "Loading" in settled(server)
    for process in psutil.Process(head.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert server.process.wait(120) == 1
    output = server.log.read_text()
    assert output.count("Error: Ray stopped unexpectedly") == 1 and "More is in /" in output
