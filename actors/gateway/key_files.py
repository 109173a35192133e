"""Keeps a gateway's keys the same as their files, so that a change to them restarts nothing."""

import asyncio
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml
from pydantic import TypeAdapter, ValidationError

from actors.gateway.access import Keyring, configured_keys
from actors.settings import ApiKey, StartupError

logger = logging.getLogger("ray.serve")

REREAD_S = 2
_KEYS = TypeAdapter(list[ApiKey])


class _AsTyped(yaml.BaseLoader):
    """Leaves every value but null as text. YAML would otherwise turn the key 0123 into 83."""


_AsTyped.add_implicit_resolver("!null", re.compile(r"^(null|~|)$"), ["n", "~", ""])
_AsTyped.add_constructor("!null", lambda _loader, _node: None)


def listed_keys(keys: Sequence[ApiKey], file: str | None) -> list[ApiKey]:
    """Takes the settings `api_keys` and `api_keys_file`. No message quotes the file."""
    if file is None:
        return configured_keys(keys)
    try:
        return _KEYS.validate_python(yaml.load(Path(file).read_bytes(), _AsTyped))
    except OSError as error:
        cause = error.strerror
    except yaml.YAMLError:
        cause = "it is not YAML"
    except ValidationError as error:
        first = error.errors()[0]
        cause = "it is not a list"
        if place := first["loc"]:
            cause = f"key {int(place[0]) + 1}: {first['msg'].removeprefix('Value error, ')}"
    raise StartupError(f"The api_keys_file {file} cannot be used: {cause}.")


class KeyFiles:
    """Holds the last list of keys that could be read, and the keyring that follows it."""

    def __init__(
        self, keys: Sequence[ApiKey], file: str | None, cache_scope: str | None = None
    ) -> None:
        self._file = file
        self._keys = listed_keys(keys, file)
        self._faults: list[str] = []
        self.keyring = Keyring(self._keys, locked=file is not None, cache_scope=cache_scope)

    @property
    def can_change(self) -> bool:
        return self._file is not None or any(key.file for key in self._keys)

    def reread(self) -> None:
        faults = []
        if self._file is not None:
            try:
                self._keys = listed_keys([], self._file)
            except StartupError as error:
                faults.append(f"{error} The list before it stays in use.")
        faults += self.keyring.replace(self._keys)
        for fault in faults:
            if fault not in self._faults:
                logger.error(fault)
        self._faults = faults

    async def follow(self, expect_tenants: Callable[[list[str]], None]) -> None:
        while True:
            await asyncio.to_thread(self.reread)
            expect_tenants(self.keyring.tenants)
            await asyncio.sleep(REREAD_S)
