"""Has vLLM parse its flags while Ray starts, so that a mistake is reported early."""

import contextlib
import json
import os
import subprocess
import sys

from actors.heap import lasting_objects
from actors.settings import StartupError
from cluster.config import Config

BAD_FLAG = 2


class FlagCheck(contextlib.AbstractContextManager["FlagCheck"]):
    """Runs in a child process, so that this one never imports vLLM. Nothing waits for it."""

    def __init__(self, config: Config) -> None:
        flags = [[*config.vllm_args, *group.vllm_args] for group in config.groups.values()]
        self._process = None
        if any(flags):
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                # Without this, `python -m` would import from the current folder first.
                env=os.environ | {"PYTHONSAFEPATH": "1"},
            )
            assert self._process.stdin is not None
            with self._process.stdin as stdin:
                json.dump([config.model, flags], stdin)

    def raise_if_failed(self) -> None:
        if self._process is not None and self._process.poll() == BAD_FLAG:
            assert self._process.stdout is not None
            raise StartupError(json.loads(self._process.stdout.readlines()[-1]))

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()


if __name__ == "__main__":
    with lasting_objects():
        from actors.engine.arguments import parse

    model, flag_lists = json.load(sys.stdin)
    try:
        for flag_list in flag_lists:
            parse(model, flag_list)
    except StartupError as error:
        print(json.dumps(str(error)))
        sys.exit(BAD_FLAG)
