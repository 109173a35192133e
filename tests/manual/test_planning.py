import importlib.util

import pytest

from tests.manual.pages import NUMBER, Page
from tests.rays import lacking


@pytest.mark.parametrize("page", ["size", "large"])
def test_the_planner_s_pages(page, tmp_path):
    if importlib.util.find_spec("aiconfigurator_core") is None:
        lacking("The extra `estimator` is not installed.")
    Page(page).follow(tmp_path, varies=NUMBER, needs=["awk"])
