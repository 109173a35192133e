"""The manual's page for teams, whose configuration is a part of this folder's cluster."""

import pytest

from tests.manual.pages import Page

pytestmark = pytest.mark.engine


def test_share_a_fleet_between_teams(server, tmp_path):
    Page("share").follow(tmp_path, url=server.url, needs=["curl", "jq"])
