import pytest

from benchmarks.harness.servers import modelled_flags
from tests.actors.engine.local import local_server


@pytest.fixture(scope="module")
def server():
    with local_server(*modelled_flags(instant=True, host_ms=0)) as running:
        yield running
