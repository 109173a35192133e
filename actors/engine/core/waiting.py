"""Treats vLLM's queues of waiting requests as one, so that no prompt starts outside the plan."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

# In turn: requests that hold blocks, such as those whose prefix is being loaded; ordinary ones; and
# those that a limit on KV loads applies to. `test_waiting.py` fails when vLLM adds a queue.
QUEUES = ("kv_holding_waiting", "waiting", "async_kv_waiting")


def waiting_requests(scheduler: Scheduler) -> list[Request]:
    return [request for name in QUEUES for request in getattr(scheduler, name)]


@contextmanager
def only_planned(scheduler: Scheduler, place: Mapping[str, int]) -> Iterator[None]:
    """Leaves in each queue only the requests that have a `place` in the plan, in that order."""
    held_back = {}
    for name in QUEUES:
        queue = getattr(scheduler, name)
        held_back[name] = [request for request in queue if request.request_id not in place]
        planned = [request for request in queue if request.request_id in place]
        planned.sort(key=lambda request: place[request.request_id])
        setattr(scheduler, name, FCFSRequestQueue(planned))
    try:
        yield
    finally:
        for name, requests in held_back.items():
            getattr(scheduler, name).extend(requests)
