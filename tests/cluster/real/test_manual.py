"""The manual's pages that need a real model. This folder's cluster is the one of the first."""

import pytest

from tests.manual.pages import NUMBER, Page

pytestmark = pytest.mark.engine


def test_serve_a_model(server, tmp_path):
    page = Page("serve")
    page.start.check(server.log.read_text(), varies=NUMBER)
    page.follow(tmp_path, url=server.url, varies=NUMBER, needs=["curl", "jq"])


def test_run_a_batch_overnight(server, tmp_path):
    Page("batch").follow(tmp_path, url=server.url, needs=["jq"])


def test_connect_a_coding_agent(server, tmp_path):
    Page("agent").follow(tmp_path, url=server.url, needs=["curl", "jq"])
