"""vLLM's KV cache with prefix caching, tracked in runs of blocks rather than block by block."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class BlockRun:
    """Consecutive full blocks: a span that requests can share, or one request's own tail."""

    blocks: int
    key: int | None = None
    users: int = 1
    end_span: int = 0
    """How many of the prompt's spans lie before the end of a shared run."""


@dataclass(slots=True)
class Holding:
    """A request's place in the cache."""

    spans: list[BlockRun] = field(default_factory=list)
    tail: BlockRun | None = None
    """What it left behind when it was preempted, and may find again."""
    tail_after_spans: int = 0
    owed_blocks: int = 0
    """Blocks for the request's `cached_tokens`, which it takes with its first chunk."""

    @property
    def end_span(self) -> int:
        return self.spans[-1].end_span if self.spans else 0


class Cache:
    def __init__(self, total_blocks: int, block_size: int, span_tokens: int) -> None:
        self.block_size = block_size
        self.span_tokens = span_tokens
        self.total_blocks = self.free_blocks = self._blank_blocks = total_blocks
        self._evictable: OrderedDict[BlockRun, None] = OrderedDict()
        # Requests that compute the same span at the same time each keep a copy, as in vLLM.
        self._copies: dict[int, list[BlockRun]] = {}
        self.changed_keys: set[int] = set()
        """Added or evicted since somebody last cleared this."""
        self.on_evict: Callable[[int, int], None] = lambda key, blocks: None

    def __contains__(self, key: int) -> bool:
        return key in self._copies

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def blocks_of(self, key: int) -> int:
        return self._copies[key][0].blocks

    def further(
        self, keys: Sequence[int], spans: int, tokens: int, elsewhere: Container[int]
    ) -> tuple[list[int], int]:
        """The keys after the first `spans` that another tier has, and the tokens to their end."""
        found, most_spans = [], min(len(keys), (tokens - 1) // self.span_tokens)
        while spans < most_spans and (key := keys[spans]) in elsewhere:
            if (end := bisect_left(keys, True, spans, key=key.__ne__)) > most_spans:
                break
            found.append(key)
            spans = end
        return found, self._full_blocks(spans) * self.block_size

    def cached_spans(self, keys: Sequence[int]) -> int:
        """How many spans at the start of a prompt are in the cache."""
        spans = 0
        while spans < len(keys) and (copies := self._copies.get(keys[spans])):
            spans = copies[0].end_span
        return spans

    def find(
        self, keys: Sequence[int], tokens: int, holding: Holding
    ) -> tuple[list[BlockRun], int]:
        """The runs that a request would reuse, and their tokens. The last token never counts."""
        if not keys and holding.tail is None:
            return [], 0
        runs, spans = [], 0
        most_spans = min(len(keys), (tokens - 1) // self.span_tokens)
        while spans < most_spans:
            copies = self._copies.get(keys[spans])
            if not copies or copies[0].end_span > most_spans:
                break
            runs.append(copies[0])
            spans = copies[0].end_span
        found_tokens = self._full_blocks(spans) * self.block_size
        tail = holding.tail
        if tail is not None and tail.blocks and len(runs) == holding.tail_after_spans:
            runs.append(tail)
            found_tokens += tail.blocks * self.block_size
        return runs, found_tokens

    @staticmethod
    def blocks_in_use(runs: Sequence[BlockRun]) -> int:
        """Those that running requests hold, so that sharing them takes nothing from the free."""
        return sum([run.blocks for run in runs if run.users])

    def adopt(self, runs: Sequence[BlockRun], holding: Holding) -> None:
        for run in runs:
            if not run.users:
                del self._evictable[run]
                self.free_blocks -= run.blocks
            run.users += 1
        holding.spans = [run for run in runs if run.key is not None]
        holding.tail = None

    def take(self, blocks: int) -> None:
        """Blank blocks go first, then the least recently used, each run from its end."""
        assert blocks <= self.free_blocks, "a step was given blocks that are not free"
        self.free_blocks -= blocks
        self._blank_blocks -= blocks
        while self._blank_blocks < 0:
            run = next(iter(self._evictable))
            if run.key is not None:
                self._copies[run.key].remove(run)
                if not self._copies[run.key]:
                    del self._copies[run.key]
                    self.changed_keys.add(run.key)
                    self.on_evict(run.key, run.blocks)
                run.key = None
            if run.blocks > -self._blank_blocks:
                run.blocks += self._blank_blocks
                self._blank_blocks = 0
            else:
                self._blank_blocks += run.blocks
                run.blocks = 0
                del self._evictable[run]

    def publish(self, keys: Sequence[int], computed_tokens: int, holding: Holding) -> None:
        """Offers the spans that a request has completed to other requests."""
        start, computed_spans = holding.end_span, computed_tokens // self.span_tokens
        while start < len(keys):
            key = keys[start]
            end = bisect_left(keys, True, start, key=key.__ne__)
            if end > computed_spans:
                break
            run = BlockRun(self._full_blocks(end) - self._full_blocks(start), key, end_span=end)
            start = end
            holding.spans.append(run)
            self._copies.setdefault(key, []).append(run)
            self.changed_keys.add(key)

    def release(self, computed_tokens: int, holding: Holding) -> None:
        full_blocks, rest = divmod(computed_tokens, self.block_size)
        self._blank_blocks += rest > 0
        self.free_blocks += rest > 0
        holding.tail = BlockRun(full_blocks - self._full_blocks(holding.end_span))
        holding.tail_after_spans = len(holding.spans)
        for run in holding.tail, *reversed(holding.spans):
            run.users -= 1
            if not run.users and (run.blocks or run.key is not None):
                self._evictable[run] = None
                self.free_blocks += run.blocks
        holding.spans = []

    def _full_blocks(self, spans: int) -> int:
        """A block that straddles two spans belongs to the later one, so a run may have none."""
        return spans * self.span_tokens // self.block_size
