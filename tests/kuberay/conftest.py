"""A one-node Kubernetes with KubeRay's operator, in a network namespace of its own."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from tests import rays
from tests.deploy import api_server
from tests.deploy.chart import program
from tests.kuberay import containers, network
from tests.kuberay.kubelet import NAME, Kubelet


def controller_manager(folder):
    return [
        *(program("kube-controller-manager"), f"--kubeconfig={folder}/kubeconfig"),
        *("--leader-elect=false", "--secure-port=0", f"--root-ca-file={folder}/apiserver.crt"),
        f"--flex-volume-plugin-dir={folder}/plugins",
        # The stand-in for the kubelet sends no heartbeats.
        "--controllers=*,-node-lifecycle-controller",
    ]


def proxy(folder):
    return [
        *(program("kube-proxy"), f"--kubeconfig={folder}/kubeconfig"),
        *("--proxy-mode=nftables", f"--hostname-override={NAME}"),
        # With these at 0, it changes no setting outside the namespace.
        *("--conntrack-max-per-core=0", "--oom-score-adj=0"),
        *("--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0"),
    ]


def operator(kubelet):
    path = Path(shutil.which("kuberay-operator")).resolve()
    mounts = kubelet.name_files | {str(kubelet.folder): kubelet.folder, "/run/operator": path}
    command = "/run/operator", "--enable-leader-election=false"
    return [*containers.sandbox("operator", mounts), *command]


@pytest.fixture(scope="session")
def kubelet(tmp_path_factory):
    if not shutil.which("kuberay-operator"):
        pytest.exit("kuberay-operator is not on PATH. See tests/README.md.", 1)
    if not any(Path(os.environ.get("PACELINE_CRDS", "/nowhere")).glob("*rayclusters*")):
        pytest.exit("$PACELINE_CRDS lacks KubeRay's CRDs. See tests/README.md.", 1)
    program("nft")
    folder = tmp_path_factory.mktemp("kuberay")
    print(f"The logs are in {folder}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(stack.enter_context(rays.namespace()).entered())
        network.make_node()
        kubernetes = stack.enter_context(api_server.started(folder, address=network.NODE))
        kubelet = stack.enter_context(Kubelet(kubernetes, folder))
        variables = {"PATH": os.environ["PATH"], "KUBECONFIG": str(kubernetes.kubeconfig)}
        parts = {"controllers": controller_manager(folder), "proxy": proxy(folder)}
        for name, command in (parts | {"operator": operator(kubelet)}).items():
            stack.enter_context(rays.running(command, folder / f"{name}.log", env=variables))
        yield kubelet
