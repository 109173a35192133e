"""The outside programs, and the chart as Helm renders it."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.harness.servers import ROOT
from cluster import build_app
from tests.rays import lacking

CHART = ROOT / "helm" / "paceline"
VALUES = Path(__file__).parent / "values"
TOOLS = [ROOT / ".tools" / folder / "bin" for folder in ("conda", "node", "debian/usr")]


def program(name):
    path = os.pathsep.join([*map(str, TOOLS), os.environ["PATH"]])
    return shutil.which(name, path=path) or lacking(f"{name} is missing. See `make tools`.")


class ProgramError(Exception):
    pass


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        raise ProgramError(result.stdout + result.stderr)
    return result.stdout


def helm(verb, values, *flags):
    """`helm VERB llm CHART`, with the one value that has no default."""
    given = ["--values", "-", "--set", "image.repository=paceline"]
    return run(program("helm"), verb, "llm", CHART, *given, *flags, input=json.dumps(values))


def values_file(name):
    return yaml.safe_load((VALUES / f"{name}.yaml").read_text())


@dataclass
class Release:
    objects: list[dict]

    def all(self, kind):
        return [item for item in self.objects if item["kind"] == kind]

    def spec(self, kind):
        (item,) = self.all(kind)
        return item["spec"]

    def files(self, suffix):
        """What the ConfigMap holds whose name ends so."""
        (found,) = (m for m in self.all("ConfigMap") if m["metadata"]["name"].endswith(suffix))
        return found["data"]

    @property
    def keys(self):
        return json.loads(self.files("key-list")["keys.json"])

    @property
    def serve_config(self):
        return yaml.safe_load(self.spec("RayService")["serveConfigV2"])

    @property
    def application(self):
        return self.serve_config["applications"][0]

    @property
    def cluster(self):
        return self.spec("RayService")["rayClusterConfig"]

    @property
    def pods(self):
        """The pod templates, by the name of their group."""
        groups = {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}
        groups["head"] = self.cluster["headGroupSpec"]
        return {name: group["template"] for name, group in groups.items()}

    def container(self, group):
        return self.pods[group]["spec"]["containers"][0]

    def variables(self, group):
        return {v["name"]: v.get("value") or v["valueFrom"] for v in self.container(group)["env"]}


def render(**values):
    documents = yaml.safe_load_all(helm("template", values, "--namespace", "models"))
    return Release([document for document in documents if document])


def built(application):
    """Serve's deployments by name, before the overrides under `deployments`."""
    gateway = build_app(application["args"])._bound_deployment
    *_, admission, workers = gateway.init_args
    bound = [admission, *(group for groups in workers.values() for group in groups)]
    return {part.name: part for part in (gateway, *(part._bound_deployment for part in bound))}
