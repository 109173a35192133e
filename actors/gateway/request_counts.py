"""Holds keys to their `requests_per_minute`, which admission counts for all the gateways."""

import asyncio
import itertools
import math

from actors.api.caller import Caller
from actors.api.errors import ApiError
from actors.common.clock import now_ms
from actors.common.messages import Count, Counted
from actors.links.admission_link import AdmissionLink
from scheduler.admission.queue.quotas import Quotas
from scheduler.messages import Allowance, Reason

PATIENCE_S = 1.0


class RequestCounts:
    """Holds the questions that admission has yet to answer."""

    def __init__(self, admission: AdmissionLink, own: Quotas) -> None:
        """`own` is the gateway's count, which decides while admission does not answer."""
        self._admission, self._own = admission, own
        self._serials = itertools.count()
        self._asked: dict[int, asyncio.Future[Allowance]] = {}

    async def count(self, caller: Caller) -> None:
        if (quota := caller.request_quota) is None:
            return
        if (allowance := await self._ask(Count(next(self._serials), quota))) is None:
            allowance = self._own.count_request(quota, now_ms())
        elif not allowance.wait_ms:
            self._own.spend(quota, 1, now_ms())
        caller.requests_left = allowance.left
        if allowance.wait_ms:
            raise ApiError(
                429,
                f"This key has sent its {quota.per_minute:,} requests a minute "
                "(requests_per_minute).",
                retry_after_s=math.ceil(allowance.wait_ms / 1000),
                reason=Reason.RATE_LIMITED.value,
            )

    def answered(self, counted: Counted) -> None:
        if (asked := self._asked.get(counted.serial)) and not asked.done():
            asked.set_result(counted.allowance)

    async def _ask(self, count: Count) -> Allowance | None:
        if self._admission.link is None:
            return None
        self._asked[count.serial] = answer = asyncio.get_running_loop().create_future()
        self._admission.send(count)
        try:
            return await asyncio.wait_for(answer, PATIENCE_S)
        except TimeoutError:
            return None
        finally:
            del self._asked[count.serial]
