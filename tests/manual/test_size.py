import importlib.util

from tests.manual.pages import NUMBER, Page
from tests.rays import lacking


def test_size_a_fleet(tmp_path):
    if importlib.util.find_spec("aiconfigurator_core") is None:
        lacking("The extra `estimator` is not installed.")
    Page("size").follow(tmp_path, varies=NUMBER, needs=["awk"])
