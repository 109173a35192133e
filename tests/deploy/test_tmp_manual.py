from tests.deploy.test_kubernetes import kubernetes, pytestmark
from benchmarks.harness.servers import ROOT
from tests.manual.pages import Page
def test_the_manual_s_page_installs_and_upgrades(kubernetes, tmp_path):
    (tmp_path / "helm").symlink_to(ROOT / "helm")
    kubeconfig = str(kubernetes.kubeconfig)
    Page("kubernetes").follow(tmp_path, varies=r"LAST DEPLOYED.*", needs=["helm"], KUBECONFIG=kubeconfig)
