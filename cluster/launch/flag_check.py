"""Has vLLM parse its flags while Ray starts, so that a mistake is reported early."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from actors.engine.refusals import variable_faults
from actors.heap import lasting_objects
from actors.settings import StartupError
from actors.vllm_flags import split_api_keys

BAD_FLAG = 2


class FlagCheck(contextlib.AbstractContextManager["FlagCheck"]):
    """Runs in a child process, so that this one never imports vLLM."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` need not be valid. Whatever flags can be found in it are checked."""
        flags, models = _flags(config), sections(config, "models") or [config | {"vllm_args": []}]  # type: ignore[operator]
        each = [(_flags(model), list(map(_flags, sections(model, "groups")))) for model in models]
        self._process = None
        if flags or any(own or any(groups) for own, groups in each):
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
                json.dump([flags, each], stdin)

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


def sections(parent: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    named = parent.get(key)
    return [s for s in named.values() if isinstance(s, Mapping)] if isinstance(named, dict) else []


def _flags(section: Mapping[str, Any]) -> list[str]:
    words = section.get("vllm_args")
    try:
        return split_api_keys(list(map(str, words)))[1] if isinstance(words, list) else []
    except ValueError:
        return []  # The configuration's own check names this.


if __name__ == "__main__":
    with lasting_objects():
        from actors.engine.arguments import all_faults

    found = all_faults(*json.load(sys.stdin))
    print(json.dumps(found))
    sys.exit(BAD_FLAG if found else 0)
