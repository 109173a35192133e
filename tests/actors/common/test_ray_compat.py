"""Each test fails if Ray changes an internal that `actors.common.ray_compat` relies on."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from ray._common.usage import usage_lib

from actors.common import ray_compat
from benchmarks.harness.servers import ROOT, START_S
from cluster.launch.private_ray import private_home
from tests.folders import fill_with_namesakes

RAY = Path(ray.__file__).parent


def test_ray_still_reads_every_switch_that_paceline_sets():
    chart = (ROOT / "helm/paceline/templates/_pod.tpl").read_text()
    switches = {*ray_compat.REPLICA_ENVIRONMENT, *ray_compat.PRIVATE_RAY_ENVIRONMENT}
    switches |= set(re.findall(r"\bRAY_\w+", chart))
    folders = ("_common", "_private", "dashboard", "serve")
    source = "".join(file.read_text() for name in folders for file in (RAY / name).rglob("*.py"))
    native = (RAY / "_raylet.so").read_bytes()

    def is_read(name):
        return f'"{name}"' in source or f"{name}\0".encode() in native

    assert [name for name in switches if not is_read(name)] == []
    assert not is_read("RAY_worker_nice")


def test_the_bootstrap_file_keeps_a_head_from_querying_cloud_metadata(tmp_path, monkeypatch):
    queries = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: queries.append(1))
    caller = (RAY / "dashboard/modules/usage_stats/usage_stats_head.py").read_text()
    assert f'"~/{ray_compat.BOOTSTRAP_FILE}"' in caller
    usage_lib.get_cluster_config_to_report(private_home(tmp_path) / ray_compat.BOOTSTRAP_FILE)
    assert not queries
    usage_lib.get_cluster_config_to_report(tmp_path / "missing.yaml")
    assert queries


def test_no_other_module_of_the_product_uses_rays_internals():
    internals = r"ray[\w.]*\._[a-z]|from ray\S* import _|__ray_|node:__|\b_blocking\b|_temp_dir"
    files = [f for name in ("actors", "cluster") for f in (ROOT / name).rglob("*.py")]
    users = [f.name for f in files if re.search(rf'{internals}|"RAY_(?!AUTH)', f.read_text())]
    assert users == ["ray_compat.py"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What `tests/actors/common/ray_probe.py` observes on a private Ray."""
    folder = fill_with_namesakes(tmp_path_factory.mktemp("project"))
    command = [sys.executable, "-P", Path(__file__).with_name("ray_probe.py"), folder / "seen.json"]
    subprocess.run(command, cwd=folder, check=True, timeout=START_S)
    return json.loads((folder / "seen.json").read_text()) | {"folder": folder}


@pytest.mark.engine
class TestOnALiveRay:
    def test_a_replica_is_called_by_its_address_which_ends_in_its_id(self, seen):
        assert seen["called_pid"] == seen["replica"]["pid"]
        assert ray_compat.name_of(seen["replica"]["address"]) == seen["replica"]["id"]

    def test_a_node_has_the_resources_that_tie_actors_to_it(self, seen):
        wanted = {ray_compat.HEAD_NODE_RESOURCE, ray_compat.node_resource("127.0.0.1")}
        assert wanted <= seen["resources"].keys()

    def test_serve_in_a_replica_takes_the_switches_of_its_environment(self, seen):
        assert seen["replica"]["switches"] == [False, False]

    def test_an_operator_s_thread_count_is_told_from_the_one_that_ray_sets(self, seen):
        assert seen["replica"]["threads"] == ["1", None]
        assert seen["replica"]["given_threads"] == "1"

    def test_a_replica_listens_only_on_loopback(self, seen):
        assert len(seen["listening"]) >= 2 and all("127.0.0.1" in ip for ip in seen["listening"])

    def test_a_replica_s_log_survives_dict_config(self, seen):
        assert "Written after dictConfig" in seen["replica_log"]

    def test_nothing_is_imported_from_the_current_folder(self, seen):
        assert seen["replica"]["child_status"] == 0
        assert not list(seen["folder"].glob("imported-*"))

    def test_the_vital_processes_are_found(self, seen):
        assert seen["vital"] == ["gcs_server", "raylet"]

    def test_a_deployment_s_variables_can_be_read_until_it_is_deleted(self, seen):
        (variables,) = seen["environments"]
        assert ray_compat.REPLICA_ENVIRONMENT.items() <= variables.items()
        assert seen["environments_after_deletion"] is None

    def test_a_constructor_s_error_is_cut_out_of_serve_s_status(self, seen):
        assert seen["failure"] == "The reason, in full."

    def test_a_gang_that_waits_for_room_is_found_with_what_it_asks_for(self, seen):
        assert seen["view"]["starting"] == {"default": 1}
        assert "2 workers at once, each with 4 absent" in seen["view"]["troubles"]["default"]

    def test_what_is_free_is_known_for_each_node(self, seen):
        (node,) = seen["free"]
        assert node["CPU"] == seen["resources"]["CPU"]
