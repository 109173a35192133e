"""Has vLLM parse its flags while Ray starts, so that a mistake is reported early."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence

from actors.engine.refusals import variable_faults
from actors.heap import lasting_objects
from actors.settings import StartupError

BAD_FLAG = 2


class FlagCheck(contextlib.AbstractContextManager["FlagCheck"]):
    """Runs in a child process, so that this one never imports vLLM."""

    def __init__(self, flags: Sequence[str], group_flags: Sequence[Sequence[str]]) -> None:
        self._process = None
        if flags or any(group_flags):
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
                json.dump([flags, group_flags], stdin)

    def faults(self) -> list[str]:
        """Waits for the check."""
        if self._process is None:
            return variable_faults()
        assert self._process.stdout is not None
        lines = self._process.stdout.readlines()
        if self._process.wait() not in (0, BAD_FLAG):
            return ["vLLM's parser failed on these flags. `paceline serve --verbose` shows why."]
        faults: list[str] = json.loads(lines[-1])
        return faults

    def raise_if_failed(self) -> None:
        """Does not wait."""
        ended = self._process is None or self._process.poll() == BAD_FLAG
        if ended and (faults := self.faults()):
            raise StartupError("\n".join(faults))

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()


if __name__ == "__main__":
    with lasting_objects():
        from actors.engine.arguments import all_faults

    found = all_faults(*json.load(sys.stdin))
    print(json.dumps(found))
    sys.exit(BAD_FLAG if found else 0)
