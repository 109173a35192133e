"""Where a gateway sends its streams while there is no admission actor to ask."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from scheduler.gateway.streams import State, Stream, T
from scheduler.messages import Placement
from scheduler.tuning import TUNING


def placements(
    open_streams: Iterable[Stream[T]], lengths: Mapping[str, int]
) -> Iterator[tuple[Stream[T], str]]:
    """Pairs queued streams, most urgent first, with the least busy workers that hold them.

    `lengths` has the workers in reach. Each gets a few prompts at a time, and no best-effort work.
    """
    timely = [stream for stream in open_streams if not stream.ticket.best_effort]
    streams = Counter(stream.worker for stream in timely)
    prompts = Counter(stream.worker for stream in timely if stream.state is not State.STREAMING)
    queued = (stream for stream in timely if stream.state is State.QUEUED)
    for stream in sorted(queued, key=lambda s: (not s.moved, s.ticket.priority)):
        free = [worker for worker in lengths if prompts[worker] < TUNING.unadmitted_prompts]
        if not free:
            return
        if roomy := [worker for worker in free if stream.length < lengths[worker]]:
            worker = min(roomy, key=streams.__getitem__)
            yield stream, worker
            if stream.worker is not None:  # Otherwise it was refused.
                streams[worker] += 1
                prompts[worker] += 1


def rank_for(placement: Placement | None, requests: Sequence[int]) -> int:
    """A gateway chooses only a replica, whose rank with the fewest `requests` then gets it."""
    return placement.rank if placement else requests.index(min(requests))
