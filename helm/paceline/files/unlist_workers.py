"""Runs beside the head, and keeps its cluster's workers out of the Service.

KubeRay's selector takes in every worker, and workers get an EndpointSlice of their own because they
lack the gateways' port. When the Service moves to a second cluster, Kubernetes may overwrite the
gateways' slice with workers before it lists the new gateways, and connections are refused. With
only gateways selected there is one slice, which changes in one write.
"""

import json
import os
import signal
import ssl
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

# The account that KubeRay makes for Ray's autoscaler, which may already list and patch pods.
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PODS = f"https://kubernetes.default.svc/api/v1/namespaces/{os.environ['NAMESPACE']}/pods"
LISTED_WORKERS = (
    f"ray.io/cluster={os.environ['CLUSTER']},app.kubernetes.io/component=worker,ray.io/serve=true"
)
LOOK_EVERY_S = 1


def call(path: str, patch: object = None) -> bytes:
    headers = {
        "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
        "Content-Type": "application/merge-patch+json",
    }
    data, method = (json.dumps(patch).encode(), "PATCH") if patch else (None, "GET")
    request = urllib.request.Request(PODS + path, data, headers, method=method)
    context = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    # Python 3.13 asks for extensions that many clusters' own authorities lack.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with urllib.request.urlopen(request, timeout=10, context=context) as response:
        return bytes(response.read())


# A container's first process ignores any signal that it has no handler for.
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
query = urllib.parse.urlencode({"labelSelector": LISTED_WORKERS, "resourceVersion": 0})
while True:
    try:
        for pod in json.loads(call(f"?{query}"))["items"]:
            call(f"/{pod['metadata']['name']}", {"metadata": {"labels": {"ray.io/serve": "false"}}})
    except Exception as error:  # KubeRay never restarts a container of the head.
        print(f"Trying again, after {error!r}", flush=True)
    time.sleep(LOOK_EVERY_S)
