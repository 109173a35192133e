"""Turns a trace's hash ids into prefix keys, and works out how many tokens an id names."""

import hashlib
import itertools
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster.planning.traces.rows import TraceError

# A block size must explain this share of the rows, so that a few damaged ones change nothing.
FITTING_SHARE = 0.95
# The simulated cache offers and evicts a run of blocks as a whole. Longer runs would be faster to
# simulate, but coarser than the 512-token blocks of Mooncake's trace.
MAX_RUN_TOKENS = 512

Integers = NDArray[np.int64]


class BlockSize(NamedTuple):
    tokens: int | None
    """None if no two requests share a block, whichever size is right."""
    note: str


class HashIds:
    """The hash ids of each request, kept as one array of chained keys.

    Two keys are equal only after equal prefixes in the same file. They are the same in every
    process, because Python salts the hashes of strings but not those of integers.
    """

    def __init__(self, source: str) -> None:
        self._root = _as_integer(source)
        self._keys = array("q")
        self._counts = array("q")

    def __bool__(self) -> bool:
        return bool(self._keys)

    def add(self, cell: object) -> None:
        """Takes the next request's ids: a JSON list, text that lists them, or None."""
        ids: Sequence[int] = ()
        if isinstance(cell, list) and set(map(type, cell)) == {int}:
            ids = cell
        elif cell is not None:
            ids = [_as_integer(word) for word in re.findall(r"[\w-]+", str(cell))]
        if ids:
            keys = itertools.accumulate(ids, lambda key, id_: hash((key, id_)), initial=self._root)
            self._keys.extend(itertools.islice(keys, 1, None))
        self._counts.append(len(ids))

    def block_size(self, prompts: Integers, given: int | None, rows_win: bool) -> BlockSize:
        """The tokens in an id. With `rows_win`, `given` counts only if the rows leave it open."""
        sizes = _fitting_sizes(prompts, np.asarray(self._counts))
        powers_of_two = [size for size in sizes if size.bit_count() == 1]
        unbounded = bool(sizes) and sizes[-1] > prompts[np.asarray(self._counts) > 0].max()
        likely = [] if unbounded else sizes if len(sizes) == 1 else powers_of_two
        fit = " to ".join(f"{size:,}" for size in sorted({*sizes[:1], *sizes[-1:]}))
        fit += " or more" if unbounded else ""

        if given and (given in sizes or not (rows_win and len(likely) == 1)):
            doubt = f", although the rows suggest {fit}" if sizes and given not in sizes else ""
            return BlockSize(given, f"a hash id is {given:,} tokens, from --hash-block{doubt}")
        if len(sizes) == len(likely) == 1:
            return BlockSize(sizes[0], f"a hash id is {fit} tokens, from the rows' lengths")
        if len(likely) == 1:
            return BlockSize(
                likely[0],
                f"a hash id is assumed to be {likely[0]:,} tokens (--hash-block sets it); "
                f"the rows' lengths allow {fit}",
            )
        keys, _ = self._whole_blocks(prompts, min(sizes, default=1))
        if len(np.unique(keys)) == len(keys):
            return BlockSize(None, "its hash ids show no shared prefix")
        problem = (
            f"its lengths allow a hash id to be {fit} tokens"
            if sizes
            else "no one block size explains how many hash ids its prompts have"
        )
        raise TraceError(f"{problem}; give the tokens in an id with --hash-block")

    def prefix_keys(self, prompts: Integers, block_tokens: int) -> Iterator[tuple[int, ...]]:
        """A key for each whole block of each prompt. Blocks always shared together repeat one."""
        keys, counts = self._whole_blocks(prompts, block_tokens)
        stops = np.cumsum(counts)
        _, inverse, users = np.unique(keys, return_inverse=True, return_counts=True)

        # A run ends where a prompt that shares it ends or goes its own way, and at the size limit.
        ends_run = np.diff(users[inverse], append=0) != 0
        ends_run[stops[counts > 0] - 1] = True
        ends_run |= (_positions(counts) + 1) % max(MAX_RUN_TOKENS // block_tokens, 1) == 0
        # A prompt's last token is always computed, so it can reuse all but the block with that.
        ends_on_a_block = (counts > 1) & (counts * block_tokens == prompts)
        ends_run |= np.isin(keys, keys[stops[ends_on_a_block] - 2])

        for start, stop in zip((stops - counts).tolist(), stops.tolist(), strict=True):
            spans: list[int] = []
            for last in np.flatnonzero(ends_run[start:stop]).tolist():
                spans += [int(keys[start + last])] * (last + 1 - len(spans))
            yield tuple(spans)

    def _whole_blocks(self, prompts: Integers, block_tokens: int) -> tuple[Integers, Integers]:
        """The keys without those of partly filled blocks, and how many each request has left."""
        counts = np.asarray(self._counts)
        whole = np.minimum(counts, prompts // block_tokens)
        return np.asarray(self._keys)[_positions(counts) < np.repeat(whole, counts)], whole


def _positions(counts: Integers) -> Integers:
    """Each key's place within its own request."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def _fitting_sizes(prompts: Integers, counts: Integers) -> list[int]:
    """The block sizes that best explain how many ids each prompt has.

    Some traces give a partly filled last block an id, and some do not, so both are tried. Sizes
    above the longest prompt all mean that nothing is shared, so the smallest stands for them.
    """
    prompts, counts = prompts[counts > 0], counts[counts > 0]
    beyond = int(prompts.max()) + 1
    with_partial = (
        -(-prompts // counts),
        np.where(counts > 1, (prompts - 1) // np.maximum(counts - 1, 1), beyond),
    )
    without_partial = prompts // (counts + 1) + 1, prompts // counts
    votes = np.zeros(beyond + 2, dtype=np.int64)
    for least, most in with_partial, without_partial:
        possible = least <= most
        changes = np.bincount(least[possible], minlength=len(votes))
        changes -= np.bincount(most[possible] + 1, minlength=len(votes))
        votes = np.maximum(votes, np.cumsum(changes))
    if votes.max() < FITTING_SHARE * len(prompts):
        return []
    return np.flatnonzero(votes == votes.max()).tolist()


def _as_integer(word: str) -> int:
    if re.fullmatch(r"-?\d{1,40}", word):
        return int(word)
    digest = hashlib.blake2b(word.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest)
