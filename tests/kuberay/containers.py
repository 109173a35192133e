"""What a container gets: this machine's files in place of an image, its variables and volumes."""

import base64
import os
import re
import sys
from pathlib import Path

from benchmarks.harness.servers import BIN, ROOT
from tests.deploy.chart import program

# The modelled GPU is not in the package, and the model is already in the volume.
IMAGE = {"PATH": f"{BIN}:/usr/bin:/bin", "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
API_SERVER = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "KUBERNETES_SERVICE_PORT": "443"}


def sandbox(name, mounts):
    """The start of a command line. `mounts` has a file or folder of this machine for each path."""
    words = [program("bwrap"), "--unshare-pid", "--as-pid-1", "--die-with-parent"]
    words += ["--unshare-uts", "--hostname", name[:63], "--chdir", "/tmp"]
    for path in Path("/").iterdir():
        if path.is_symlink():
            words += ["--symlink", path.readlink(), path]
        elif path.is_dir() and path.name not in ("proc", "dev", "run", "tmp"):
            words += ["--ro-bind", path, path]
    words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/run", "--tmpfs", "/tmp"]
    for path in (ROOT, sys.prefix, sys.base_prefix):
        words += ["--ro-bind", path, path]
    for path, source in mounts.items():
        words += ["--bind", source, re.sub("^/var/run", "/run", path)]
    return words


def variables(kubernetes, pod, container):
    found = IMAGE | API_SERVER
    for variable in container.get("env", ()):
        value, source = variable.get("value", ""), variable.get("valueFrom", {})
        if field := source.get("fieldRef"):
            value = _field(pod, field["fieldPath"])
        elif secret := source.get("secretKeyRef"):
            value = _data(kubernetes, pod, "secrets", secret["name"])[secret["key"]].decode()
        found[variable["name"]] = value
    return found


def command(container, variables):
    words = [*container["command"], *container.get("args", ())]
    return [re.sub(r"\$\((\w+)\)", lambda m: variables.get(m[1], m[0]), word) for word in words]


def fill(kubernetes, pod, volume, folder):
    """Writes a volume's files, or brings them up to date."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for source in volume.get("projected", {"sources": [volume]})["sources"]:
        if secret := source.get("secret"):
            files |= _data(kubernetes, pod, "secrets", secret["secretName"])
        elif named := source.get("configMap"):
            files |= _data(kubernetes, pod, "configmaps", named["name"])
        elif token := source.get("serviceAccountToken"):
            files[token["path"]] = _token(kubernetes, pod)
        elif "downwardAPI" not in source:
            return
    for name, content in files.items():
        (new := folder / f".{name}").write_bytes(content)
        new.replace(folder / name)
    for name in set(os.listdir(folder)) - files.keys():  # noqa: PTH208
        (folder / name).unlink()


def _field(pod, path):
    for part in re.findall(r"'(.+)'|(\w+)", path):
        pod = pod["".join(part)]
    return pod


def _data(kubernetes, pod, kind, name):
    path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/{kind}/{name}"
    decode = base64.b64decode if kind == "secrets" else str.encode
    return {key: decode(v) for key, v in kubernetes.api.get(path).json().get("data", {}).items()}


def _token(kubernetes, pod):
    account = f"{pod['metadata']['namespace']}/serviceaccounts/{pod['spec']['serviceAccountName']}"
    response = kubernetes.api.post(f"/api/v1/namespaces/{account}/token", json={"spec": {}})
    return response.raise_for_status().json()["status"]["token"].encode()
