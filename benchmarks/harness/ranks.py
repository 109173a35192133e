"""Modelled engines as the ranks of one replica, each stepped on a thread of its own."""

import functools
import itertools
import threading
from collections import ChainMap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from vllm.v1.engine import EngineCoreOutput

from actors.engine.core.calibration import calibrate
from actors.engine.core.lockstep import Lockstep
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.worker import DeviceStep
from scheduler.simulation.workload import Profile
from scheduler.step_time import StepShape

T = TypeVar("T")

# Ranks that are out of step would otherwise wait for each other for ever.
PATIENCE_S = 120


class ModelledRanks:
    """It is used as a `ModelledEngine` is. Requests go to the ranks in turn."""

    def __init__(self, profile: Profile, paced: bool = True, **options: Any) -> None:
        numbers = range(profile.ranks)
        self.profile = profile
        self.ranks = [
            ModelledEngine(profile=profile, paced=paced, rank=n, **options) for n in numbers
        ]
        self.requests = ChainMap(*(rank.requests for rank in self.ranks))
        self._next = itertools.cycle(self.ranks)
        self._threads = ThreadPoolExecutor(profile.ranks)
        self._barrier = threading.Barrier(profile.ranks, timeout=PATIENCE_S)
        self._parts: list[Any] = [None] * profile.ranks
        self._locksteps = []
        for number, rank in enumerate(self.ranks):
            rank.device.together = functools.partial(self._whole_step, number)
            if paced:
                self._locksteps.append(Lockstep(rank.core, functools.partial(self._gather, number)))
        if paced:
            self._each(lambda n: calibrate(self.ranks[n].core, self._locksteps[n]))

    @property
    def busy(self) -> bool:
        return any(r.busy for r in self.ranks) or any(each.is_awake for each in self._locksteps)

    def add(self, name: str, prompt: Sequence[int], max_tokens: int) -> None:
        next(self._next).add(name, prompt, max_tokens)

    def step(self) -> list[EngineCoreOutput]:
        for step in [lockstep.step_to_wake_for() for lockstep in self._locksteps]:
            for lockstep in self._locksteps if step is not None else ():
                lockstep.wake(step)  # type: ignore[arg-type]
        return [*itertools.chain(*self._each(self._paced if self._locksteps else self._stock))]

    def record_device_steps(self) -> list[DeviceStep]:
        return self.ranks[0].record_device_steps()

    def _paced(self, number: int) -> list[EngineCoreOutput]:
        self._locksteps[number].begin()
        outputs = self.ranks[number].step()
        self._locksteps[number].end(self.ranks[number].executed)
        return outputs

    def _stock(self, number: int) -> list[EngineCoreOutput]:
        outputs = self.ranks[number].step()
        if not self.ranks[number].executed:
            self.ranks[number].core.model_executor.execute_dummy_batch()
        return outputs

    def _each(self, work: Callable[[int], T]) -> list[T]:
        return list(self._threads.map(work, range(len(self.ranks))))

    def _gather(self, number: int, own: T, _kind: object = None) -> list[T]:
        self._parts[number] = own
        self._barrier.wait()
        parts = [*self._parts]
        self._barrier.wait()
        return parts

    def _whole_step(self, number: int, own: DeviceStep | None) -> DeviceStep:
        parts = [part for part in self._gather(number, own) if part]
        shapes = [part.shape for part in parts] or [StepShape(0, 1, 1)]
        chunks = {name: tokens for part in parts for name, tokens in part.chunks.items()}
        return DeviceStep(
            chunks, (own and own.shape) or StepShape(), 0, self.profile.step_ms(shapes)
        )
