"""Has vLLM parse its flags while Ray starts, so that a mistake is reported early."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from actors.common.heap import lasting_objects
from actors.config.settings import StartupError
from actors.config.vllm_flags import split_api_keys
from actors.engine.refusals import variable_faults
from cluster.config import DEFAULT_MODEL
from cluster.launch.download import model_exists

BAD_FLAG = 2


class FlagCheck(contextlib.AbstractContextManager["FlagCheck"]):
    """Runs in a child process, so that this one never imports vLLM."""

    def __init__(self, config: Mapping[str, Any], *, with_models: bool = False) -> None:
        """`config` need not be valid. Whatever flags can be found in it are checked.

        `with_models` also has each model's config read, and its adapters.
        """
        flags, models = _flags(config), sections(config, "models") or [config | {"vllm_args": []}]  # type: ignore[operator]
        each = [(_flags(model), list(map(_flags, sections(model, "groups")))) for model in models]
        sources = [_sources(model) for model in models] if with_models else []
        self._process = None
        if sources or flags or any(own or any(groups) for own, groups in each):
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
                json.dump([flags, each, sources, config.get("device") == "cpu"], stdin)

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


def _sources(section: Mapping[str, Any]) -> tuple[str, dict[str, str], bool]:
    """Its model, its adapters, and whether it is to speak."""
    adapters = section.get("adapters")
    named = adapters.items() if isinstance(adapters, dict) else ()
    usable = {str(name): source for name, source in named if isinstance(source, str) and source}
    return (
        str(section.get("model") or DEFAULT_MODEL),
        usable,
        str(section.get("speech")).lower() not in ("none", "false"),
    )


def _find_faults(flags: list[str], each: list[Any], sources: list[Any], on_cpu: bool) -> list[str]:
    with lasting_objects():
        from actors.engine.arguments import all_faults

    found = all_faults(flags, each, on_cpu)
    for (own, groups), (model, adapters, speech) in zip(each, sources, strict=False):
        from actors.engine.preflight import missing_adapters, model_faults

        if found and all_faults(flags, [(own, groups)], on_cpu):
            found += missing_adapters(adapters)
        else:
            at_hand = model_exists(model)
            found += model_faults(
                model, [*flags, *own], groups, adapters, is_at_hand=at_hand, speech=speech
            )
    return list(dict.fromkeys(found))


if __name__ == "__main__":
    faults = _find_faults(*json.load(sys.stdin))
    print(json.dumps(faults))
    sys.exit(BAD_FLAG if faults else 0)
