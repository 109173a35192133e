"""One cluster of four modelled GPUs and two gateways, for this folder's tests."""

import pytest
import yaml

from benchmarks.harness.servers import modelled_flags, paceline, wait_for
from tests.cluster.modelled.setup import CONFIG, FATAL, HANGING, KEYS
from tests.manual.pages import Page


@pytest.fixture(scope="package")
def started(tmp_path_factory, warm):
    # Slowed, so that two cores can feed four of them.
    flags = modelled_flags(slowdown=3, fatal_token=FATAL, hanging_token=HANGING)
    log = tmp_path_factory.mktemp("modelled") / "requests.jsonl"
    flags += ["--request-log", str(log), "--enable-per-request-metrics"]
    # It also has the teams of the manual's page, so that the page needs no cluster of its own.
    page = Page("share")
    teams = yaml.safe_load(page.files[page.start.command.split("--config ")[1]])
    config = teams | CONFIG | {"api_keys": CONFIG["api_keys"] + teams["api_keys"]}
    config["classes"] = teams["classes"] | CONFIG["classes"]
    variables = page.variables | warm.variables | {"BOB_KEY": KEYS["bob"]}
    with paceline(*flags, config=config, **variables) as running:
        descendants = running.processes
        running.processes = lambda: descendants() + warm.forks()
        running.request_log = log
        running.api_key = KEYS["alice"]
        yield running


@pytest.fixture
def server(started):
    """The cluster, idle and at full strength, whatever the last test did to it."""

    def whole():
        cluster = started.cluster()
        running = [replica["running"] for replica in cluster["replicas"]]
        return running == [0] * 4 and len(cluster["gateways"]) == 2

    wait_for(whole, 300)
    return started
