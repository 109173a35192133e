"""How long a request a model's fleet holds, whether or not the replicas that hold it are running.

A length here is as in admission: a replica holds a prompt that is shorter than its length.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from scheduler.kv_layout import UNLIMITED


class Group(NamedTuple):
    """A worker group, as it is configured."""

    name: str
    max_model_len: int | None
    """None if its engines choose their own, from the model or from the size of their KV cache."""
    may_sleep: bool = False


class Worker(NamedTuple):
    """A worker that takes new requests."""

    group: str
    max_model_len: int
    length: int
    """The lesser of what its context and its KV cache allow."""


class Groups:
    """Holds the length of each configured group: its flag's, until one of its workers has said."""

    def __init__(self, groups: Iterable[Group] = (), *, pooling: bool = False) -> None:
        """With `pooling` there is no output, so a prompt may fill the whole context."""
        self._groups = {group.name: group for group in groups}
        self._lengths = {
            name: (group.max_model_len or UNLIMITED) + pooling
            for name, group in self._groups.items()
        }
        self._reported: dict[str, int] = {}
        self.follow([])

    @property
    def all_may_sleep(self) -> bool:
        return bool(self._groups) and all(group.may_sleep for group in self._groups.values())

    def let_sleep(self, names: Collection[str]) -> None:
        """From now on, these groups and no others may scale to zero."""
        self._groups = {n: g._replace(may_sleep=n in names) for n, g in self._groups.items()}

    def follow(self, serving: Iterable[Worker]) -> None:
        self._awake, self._longest_serving = set[str](), 0
        for name, max_model_len, length in serving:
            self._awake.add(name)
            self._longest_serving = max(self._longest_serving, length)
            # A worker with another flag is from an earlier configuration, and will be replaced.
            if name in self._groups and self._groups[name].max_model_len in (None, max_model_len):
                self._reported[name] = max(self._reported.get(name, 0), length)
        lengths = (self._lengths | self._reported).values()
        self.longest = max([self._longest_serving, *lengths]) or UNLIMITED
        """No prompt of this length or more is worth waiting with."""

    def to_wake(self, waiting_lengths: Iterable[int]) -> set[str]:
        """For each prompt that no serving worker holds, the first group at zero that holds it."""
        asleep = [
            (name, length)
            for name, length in (self._lengths | self._reported).items()
            if self._groups[name].may_sleep and name not in self._awake
        ]
        if all(length <= self._longest_serving for _, length in asleep):
            return set()
        unheld = {tokens for tokens in waiting_lengths if tokens >= self._longest_serving}
        firsts = {next((n for n, length in asleep if tokens < length), None) for tokens in unheld}
        return {name for name in firsts if name is not None}
