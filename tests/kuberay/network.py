"""One node's network, all within the network namespace of whoever calls these."""

import itertools
from pathlib import Path

from tests.deploy.api_server import SERVICES
from tests.deploy.chart import run

NODE = "10.244.0.1"
_numbers = itertools.count(2)


def make_node():
    """It gets no default route, so nothing can leave it."""
    run("ip", "link", "add", "node0", "type", "veth", "peer", "name", "node1")
    run("ip", "address", "add", f"{NODE}/32", "dev", "node0")
    for device in ("node0", "node1"):
        run("ip", "link", "set", device, "up")
    # kube-proxy rewrites these addresses, but a packet needs a route before it gets that far.
    run("ip", "route", "add", SERVICES, "dev", "node0")
    # Each network namespace has its own copy of this switch.
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def attach(namespace):
    """Gives a pod's namespace an address, and routes all its packets through the node."""
    number = next(_numbers)
    device, address = f"pod{number}", f"10.244.0.{number}"
    peer = "peer", "name", "eth0", "netns", str(namespace.pid)
    run("ip", "link", "add", device, "type", "veth", *peer)
    run("ip", "address", "add", NODE, "peer", address, "dev", device)
    run("ip", "link", "set", device, "up")
    namespace.run("ip", "address", "add", address, "peer", NODE, "dev", "eth0")
    namespace.run("ip", "link", "set", "eth0", "up")
    namespace.run("ip", "route", "add", "default", "via", NODE)
    return address


def hosts(services, pods):
    """/etc/hosts, in place of the cluster's DNS."""
    pods = [pod for pod in pods if "podIP" in pod["status"]]
    lines = ["127.0.0.1 localhost"]
    lines += [f"{pod['status']['podIP']} {pod['metadata']['name']}" for pod in pods]
    for service in services:
        name = "{name}.{namespace}".format_map(service["metadata"])
        addresses = [service["spec"]["clusterIP"]]
        if addresses == ["None"]:
            wanted = service["spec"]["selector"].items()
            chosen = [pod for pod in pods if wanted <= pod["metadata"]["labels"].items()]
            addresses = [pod["status"]["podIP"] for pod in chosen]
        lines += [f"{ip} {name}.svc.cluster.local {name}.svc {name}" for ip in addresses]
    return "\n".join(lines) + "\n"
