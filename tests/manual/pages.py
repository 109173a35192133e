"""The manual's pages of jobs, as programs.

A `console` block holds commands, each after `$ `, and what they print. A `yaml` block that opens
with `# NAME` is a file. An `sh` block needs what a test lacks, such as a registry, and is not run.
"""

import doctest
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.servers import BIN, ROOT
from tests.deploy.chart import program

ADDRESS = r"http://(localhost|127\.0\.0\.1):\d+"
NUMBER = r"\d[\d,.]*"


@dataclass(frozen=True)
class Step:
    command: str
    output: str

    def check(self, printed, varies=None):
        """`varies` is a pattern for what may differ. On the page, `...` stands for any text."""

        def stable(text):
            return re.sub("|".join(filter(None, [ADDRESS, varies])), "_", text)

        options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        # A last line of `...` may stand for no line at all.
        shown = re.sub(r"\n\.\.\.\n$", "...", stable(self.output))
        same = doctest.OutputChecker().check_output(shown, stable(printed), options)
        assert same, f"$ {self.command}\nprinted:\n{printed}\nThe manual shows:\n{self.output}"


class Page:
    def __init__(self, name):
        text = (ROOT / "docs/jobs" / f"{name}.md").read_text()
        self.files = dict(re.findall(r"```yaml\n# (\S+)\n(.*?)```", text, re.S))
        exports = " ".join(re.findall(r"^\$ export (.*)", text, re.M))
        self.variables = dict(word.split("=", 1) for word in shlex.split(exports))
        sessions = "".join(re.findall(r"```console\n(.*?)```", text, re.S))
        found = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", sessions, re.M)
        steps = [Step(*step) for step in found]
        # The command that starts a cluster is left to a fixture, which other tests share.
        self.start = next((s for s in steps if s.command.startswith("paceline serve")), None)
        self.steps = [step for step in steps if step is not self.start]

    def follow(self, folder, *, url=None, varies=None, needs=(), **variables):
        """Runs the commands in `folder`, against the cluster at `url`, and checks their output."""
        assert self.steps
        for name, text in self.files.items():
            (folder / name).write_text(text)
        path = [str(BIN), *(str(Path(program(name)).parent) for name in needs), os.environ["PATH"]]
        terminal = {"PATH": os.pathsep.join(path), "COLUMNS": "100", "no_proxy": "*"}
        environment = os.environ | terminal | self.variables | variables
        for step in self.steps:
            command = re.sub(ADDRESS, url, step.command) if url else step.command
            ended = subprocess.run(
                ["bash", "-o", "pipefail", "-c", command],
                cwd=folder,
                env=environment,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            assert ended.returncode == 0, f"$ {command}\n{ended.stdout}"
            step.check(ended.stdout, varies)
