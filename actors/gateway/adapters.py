"""Keeps track of which of a model's LoRA adapters can be used."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

from actors.engine.adapter_check import AdapterCheck
from actors.engine.adapter_files import refused_in

logger = logging.getLogger("ray.serve")

# An adapter that a replica has refused counts as broken for this long, or until it changes. Its
# requests are still sent, since the cause may be one node's, or may pass.
REFUSAL_S = 1800


class AdapterList:
    """Holds each adapter's source, and what the last `refresh` and the replicas made of it."""

    def __init__(self, check: AdapterCheck) -> None:
        self.faults: dict[str, str | None] = {}
        """By name, each with the reason that it cannot be used, if there is one."""
        self.sources: Mapping[str, str] = {}
        self._check = check
        self._usable: dict[str, Any] = {}
        self._refused_s: dict[str, float] = {}

    def configure(self, sources: Mapping[str, str]) -> None:
        self.sources = self._check.flagged | dict(sources)

    async def refresh(self) -> dict[str, Any]:
        """Returns those that can be used, as vLLM's routes want them."""
        usable, faults = {}, dict[str, str | None]()
        for name, source in self.sources.items():
            found = await asyncio.to_thread(self._check.examine, name, source)
            if isinstance(found, str):
                faults[name] = found
                if found != self.faults.get(name):
                    logger.error(found)
            else:
                usable[name], faults[name] = found, None
        unchanged = {name for name in usable if usable[name] == self._usable.get(name)}
        self._refused_s = {name: at for name, at in self._refused_s.items() if name in unchanged}
        self._usable, self.faults = usable, faults
        return usable

    def note_error(self, message: str) -> None:
        """Takes the message with which an engine has ended a request."""
        if (name := refused_in(message)) and name in self._usable:
            self._refused_s[name] = time.monotonic()

    def gauge(self) -> Metric:
        refused = sum(time.monotonic() < at_s + REFUSAL_S for at_s in self._refused_s.values())
        ready = len(self._usable) - refused
        adapters = GaugeMetricFamily("paceline_adapters", "LoRA adapters.", labels=["state"])
        adapters.add_metric(["ready"], ready)
        adapters.add_metric(["broken"], len(self.faults) - ready)
        return adapters
