"""Keeps a gateway's keys the same as their files, so that a change to them restarts nothing.

A key that is no longer in its file stops working, whatever else is wrong with that file.
"""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from pydantic import ValidationError

from actors.config.settings import ApiKey, StartupError, describe
from actors.config.yaml_files import YamlError, parse_yaml
from actors.gateway.access import KeyFault, Keyring, configured_keys

logger = logging.getLogger("ray.serve")

REREAD_S = 2
# A file this young may be written again with no change to its times, which are coarse.
SETTLED_S = 1
# One of a key's three sources and its value, in text that cannot be parsed.
_SOURCE = re.compile(r"""(?<![\w-])(key|env|file)["']?:[ \t]*["']?([^\s,\]}"']+)""")


class KeyFiles:
    """Holds the list of keys as it was last read, and the keyring that follows it."""

    def __init__(
        self,
        keys: Sequence[ApiKey],
        file: str | None,
        cache_scope: str | None = None,
        metrics_key_env: str | None = None,
    ) -> None:
        """A bad entry in the file stops no gateway from starting, or one slip would stop all."""
        self._file = file
        self._saved: bytes | str | None = None
        self._stamps: list[object] | None = None
        self._logged: set[KeyFault] = set()
        fixed = [] if file else configured_keys(keys)
        self._entries: Sequence[ApiKey | KeyFault] = fixed
        self.keyring = Keyring(
            fixed,
            follows_list=file is not None,
            cache_scope=cache_scope,
            metrics_key=os.environ.get(metrics_key_env or "", "").strip(),
        )
        self.reread()
        for fault in self.keyring.faults():
            if fault.number is None and not fault.may_wait:
                raise StartupError(str(fault))

    def reread(self) -> bool:
        """Says whether any file may have changed. If none has, nothing is parsed."""
        if self._file is not None:
            try:
                saved: bytes | str = Path(self._file).read_bytes()
            except OSError as error:
                saved = str(error.strerror)
            if saved != self._saved:
                self._saved, self._stamps = saved, None
                self._entries = self._read_list(saved)
        stamps = [_stamp(key.file) for key in self._keys() if key.file]
        if changed := stamps != self._stamps:
            self._stamps = stamps
            self.keyring.replace(self._entries)
        return changed

    def _keys(self) -> list[ApiKey]:
        return [entry for entry in self._entries if type(entry) is ApiKey]

    def _read_list(self, saved: bytes | str) -> Sequence[ApiKey | KeyFault]:
        """Takes the file's contents, or the reason that it cannot be read."""
        if isinstance(saved, str):
            return [KeyFault(saved, label=self._file)]
        try:
            if not isinstance(listed := parse_yaml(saved), list):
                raise YamlError("it has no keys" if listed is None else "it is not a list")
        except YamlError as error:
            return [*_still_named(self._keys(), saved), KeyFault(str(error), label=self._file)]
        entries = [_entry(number, item) for number, item in enumerate(listed, 1)]
        return entries or [KeyFault("it has no keys", label=self._file, may_wait=True)]

    async def follow(self, expect_tenants: Callable[[list[str]], None]) -> None:
        while True:
            await asyncio.sleep(REREAD_S)
            if await asyncio.to_thread(self.reread):
                expect_tenants(self.keyring.tenants)
            faults = self.keyring.faults()
            for fault in faults:
                if fault not in self._logged:
                    logger.error(fault)
            self._logged = set(faults)


def _entry(number: int, item: object) -> ApiKey | KeyFault:
    try:
        return ApiKey.model_validate(item)
    except ValidationError as error:
        given = item if isinstance(item, dict) else {}
        names = [given.get(field) for field in ("name", "env", "file", "tenant")]
        label = next((name for name in names if isinstance(name, str)), None)
        return KeyFault("; ".join(map(describe, error.errors())), number, label)


def _still_named(keys: Sequence[ApiKey], saved: bytes) -> list[ApiKey]:
    """Those of the keys that a broken file still has outside its comments.

    So a slip of the keyboard neither locks every tenant out, nor hides that a key was removed.
    """
    named = set(
        _SOURCE.findall(
            re.sub(r"(^|(?<=[\s,\[\]{}-]))#.*", "", saved.decode("utf-8-sig", "replace"))
        )
    )
    return [key for key in keys if key.source in named]


def _stamp(file: str) -> object:
    """Equal to an earlier one only if the file has not changed since."""
    try:
        found = os.stat(file)  # noqa: PTH116 - `Path` costs more than the call does.
    except (OSError, ValueError):
        return None
    settled = abs(time.time() - found.st_ctime) > SETTLED_S
    return (found.st_ino, found.st_size, found.st_ctime_ns) if settled else object()


def faults_in_keys(
    keys: Sequence[ApiKey], file: str | None, class_names: Collection[str]
) -> list[KeyFault]:
    """What a gateway on this machine would refuse. Raises `StartupError` if it would not start."""
    keyring = KeyFiles(keys, file).keyring
    keyring.class_names = lambda: class_names
    return keyring.faults()


def listed_keys(keys: Sequence[ApiKey], file: str | None) -> list[ApiKey]:
    return KeyFiles(keys, file)._keys()
