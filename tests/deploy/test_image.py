"""The Dockerfile's install commands, in an environment that is made to match its base.

vLLM's image has Python 3.14 as `python3` only, builds of torch and vLLM that no index has, and an
override that forces a newer NCCL than torch asks for.
"""

import os
import re
import shutil

import pytest

from benchmarks.harness.servers import BIN, ROOT
from tests.deploy.chart import run
from tests.rays import lacking

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1800)]

PYTHON = ROOT / ".tools" / "image-python"
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", " ")


@pytest.fixture
def base(tmp_path):
    """Runs a shell command as a build would."""
    if not PYTHON.exists():
        lacking("The image's Python is missing. See `make tools`.")
    prefix, work = tmp_path / "usr", tmp_path / "work"
    shutil.copytree(PYTHON, prefix, symlinks=True)
    (prefix / "bin" / "python").unlink()
    shutil.rmtree(prefix / "conda-meta")
    (prefix / "bin" / "uv").symlink_to(BIN / "uv")
    (tmp_path / "override.txt").write_text("nvidia-nccl-cu13==2.31.2\n")
    work.mkdir()
    variables = {name: v for name, v in os.environ.items() if not re.match("PYTHON|VIRTUAL", name)}
    variables |= {"PATH": f"{prefix}/bin:/usr/bin:/bin", "UV_OVERRIDE": f"{tmp_path}/override.txt"}

    def shell(command):
        return run("sh", "-c", command, cwd=work, env=variables)

    vllm = re.search(r"vllm-openai:v(\S+)", DOCKERFILE)[1]
    shell(f"uv pip install --system --python python3 vllm=={vllm}")
    for name in ("torch", "vllm"):
        (record,) = prefix.glob(f"lib/python3.14/site-packages/{name}-*.dist-info")
        metadata = (record / "METADATA").read_text()
        (record / "METADATA").unlink()  # It is a hard link into uv's cache.
        (record / "METADATA").write_text(re.sub(r"(?m)^Version: .*", r"\g<0>+cu132", metadata))
        record.rename(record.with_name(f"{record.stem}+cu132.dist-info"))
    yield shell, prefix, work
    shutil.rmtree(prefix)


def test_the_image_adds_what_its_base_lacks_and_changes_nothing_else(base):
    shell, prefix, work = base

    def packages():
        return set(shell("uv pip list --system --python python3 --format freeze").split())

    before = packages()
    assert "nvidia-nccl-cu13==2.31.2" in before
    for verb, rest in re.findall(r"^(COPY|RUN) (.+)", DOCKERFILE, re.MULTILINE):
        if verb == "COPY":
            for source in rest.split()[:-1]:
                shell(f"cp -r '{ROOT / source}' .")
        elif not rest.startswith("useradd"):
            shell(rest)

    assert before < packages()
    added = {line.partition("==")[0] for line in packages() - before}
    assert {"ray", "paceline"} <= added
    assert not [name for name in added if re.match("nvidia|cuda|torch|triton", name)]
    shutil.rmtree(work)
    work.mkdir()
    assert shell("command -v python").strip() == f"{prefix}/bin/python"
    shell("python -c 'import ray.serve, cluster.application'")
    shell("paceline serve Qwen/Qwen3-8B --max-model-len 4096 --check")
